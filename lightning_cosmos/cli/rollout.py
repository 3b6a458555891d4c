import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import Progress

from lightning_cosmos import robots
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.cli.policy_options import add_policy_options, with_policy
from lightning_cosmos.errors import printable


@contextmanager
def _quiet_stdout() -> Iterator[None]:
    """What a simulator prints, from C too, goes to standard error and leaves the scores readable by a program."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def main(argv: list[str]) -> None:
    parser = PlainParser("rollout", "Run a policy in a Gymnasium environment, and score it.")
    add_policy_options(parser)
    parser.add_argument("--env", metavar="ID", help="such as gym_pusht/PushT-v0; by default the built-in robot world")
    parser.add_argument("--world_model", metavar="RUN", help="run inside this trained world model instead")
    parser.add_argument("--env_args", type=json.loads, metavar="JSON", help="for gymnasium.make, or for WorldModelEnv")
    parser.add_argument("--episodes", type=int, help="by default 50, or in a world model as many as the video shows")
    parser.add_argument("--seed", type=int, help="of the first episode; by default 100000")
    parser.add_argument("--task", help="the instruction, in place of the environment's")
    parser.add_argument("--max_steps", type=int, help="of an episode; by default the environment's limit, or 1000")
    parser.add_argument("--execute", type=int, help="actions of each chunk to carry out; by default the run's")
    parser.add_argument("--parallel", type=int, help="episodes at once; by default 64")
    parser.add_argument("--workers", type=int, help="processes that simulate; by default none but this one")
    parser.add_argument("--video", metavar="FILE", help="an .mp4 or .gif; by default a new rollout-N.mp4 here")
    parser.add_argument("--video_episodes", type=int, help="how many it shows; by default 4, and 0 for no video")
    parser.add_argument("--json", action="store_true", help="print the scores and every episode as JSON")
    options = vars(parser.parse_args(argv))
    as_json = options.pop("json", False)
    options.setdefault("episodes", options.get("video_episodes", 4) or 1 if "world_model" in options else 50)
    options.setdefault("video", next(f for n in itertools.count() if not os.path.exists(f := f"rollout-{n}.mp4")))
    with _quiet_stdout(), Progress(console=Console(stderr=True), transient=True) as bar:
        row = bar.add_task("Starting", total=options["episodes"])

        def show(episodes: int, steps: int) -> None:
            bar.update(row, completed=episodes, description=f"{episodes} episodes over, {steps:,} steps")

        results = robots.roll_out(**with_policy(options), progress=show)
    if as_json:
        print(json.dumps(results, indent=1))
        return
    from lightning_cosmos.robots.rollouts import describe_results  # it needs torch, which --help does not

    print(describe_results(results))
    if "video" in results:
        print(printable(f"Wrote {results['video']}"))
