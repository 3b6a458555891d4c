"""The options that `cosmos rollout` and `cosmos serve` share."""

from typing import Any

from lightning_cosmos import robots
from lightning_cosmos.cli.plain_parser import PlainParser
from lightning_cosmos.robots.names import parse_renames

_FOR_LOADING = ("device", "ema", "pretrained", "steps", "execute", "dtype", "compile")


def add_policy_options(parser: PlainParser) -> None:
    parser.add_run("a policy's run folder, checkpoint or export, local or s3://")
    parser.add_argument("--rename", action="append", metavar="THEIRS=FEATURE", help="map a field; repeatable")
    parser.add_argument("--device", help="by default the GPU, if there is one")
    parser.add_argument("--dtype", help="float32, bfloat16, float16 or float8; by default bfloat16 on a GPU only")
    parser.add_argument("--compile", action="store_true", help="compile the network's blocks")
    parser.add_argument("--steps", type=int, help="sampler steps; by default the run's")
    parser.add_argument("--candidates", type=int, help="plan: draw so many chunks, and take the most valuable")
    parser.add_argument("--futures", type=int, help="for each chunk, draw its future again so many times")
    parser.add_argument("--values", type=int, help="for each future, draw its value again so many times")
    parser.add_argument("--aggregate", choices=("average", "lcb", "majority_mean"), help="of a chunk's values")
    parser.add_argument("--critic", metavar="RUN", help="another policy that draws those futures and values")


def with_policy(options: dict[str, Any]) -> dict[str, Any]:
    """The parsed options as arguments of `roll_out` or `serve`."""
    rest = {name: value for name, value in options.items() if name not in ("run", *_FOR_LOADING)}
    loading = {name: options[name] for name in _FOR_LOADING if name in options}
    rest["rename"] = parse_renames(rest.get("rename", []))
    rest |= {"critic": robots.load_policy(rest["critic"], **loading)} if "critic" in rest else {}
    return {"policy": robots.load_policy(options["run"], **loading), **rest}
