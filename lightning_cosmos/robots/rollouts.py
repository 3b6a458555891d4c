"""A policy in closed loop."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.media.writing import OUTPUT_MARK, encode_media
from lightning_cosmos.robot import TASK, Robot
from lightning_cosmos.robots.environments import BUILT_IN, Environments, Progress, make_environment
from lightning_cosmos.robots.film import Film
from lightning_cosmos.robots.names import Names
from lightning_cosmos.robots.observations import as_batch
from lightning_cosmos.robots.policy import Policy

FIRST_SEED = 100_000  # far from those that datasets are usually recorded with
_RESAMPLINGS = 4000
_Z = 1.959964  # of a 95% interval


def roll_out(
    policy: Policy,
    env: str | Callable[[], Any] = BUILT_IN,
    *,
    episodes: int = 50,
    seed: int = FIRST_SEED,
    env_args: Mapping[str, Any] | None = None,
    rename: Mapping[str, str] | None = None,
    task: str | None = None,
    max_steps: int | None = None,
    parallel: int = 64,
    workers: int = 0,
    video: storage.Location | None = None,
    video_episodes: int = 4,
    progress: Callable[[int, int], object] | None = None,
    world_model: storage.Location | None = None,
    **planning: Any,
) -> dict[str, Any]:
    """Run a policy in a Gymnasium environment, as `cosmos rollout` does.

    The result has `success_rate` and `mean_best_reward`, each with its 95% interval under the same name and
    `_interval`, and `mean_return`, `mean_steps` and `per_episode`. Success is `is_success` or `success` in any step's
    info; the rate is None if the environment tells neither.

    Args:
        policy: From `load_policy`.
        env: An id, or a function that makes the environment. By default the built-in robot world.
        episodes: How many.
        seed: That of the first episode; the others count up. It also decides the policy's noise.
        env_args: For `gymnasium.make`.
        rename: From the environment's names, nested ones joined by `/`, to the policy's, where they differ.
        task: The instruction, in place of the environment's.
        max_steps: Of an episode. By default the environment's limit, or 1000. It cannot lift that of a function's.
        parallel: Episodes that run at once, as one batch.
        workers: Processes that share the simulating. 0 does it in this one.
        video: An `.mp4` or `.gif` to write.
        video_episodes: How many it shows.
        progress: Called after each chunk, with the episodes finished and the steps taken.
        world_model: Run inside this world model, as a `WorldModelEnv` with `env_args`. It gives a video, and no scores.
        planning: `candidates` and the other options of `Policy.predict_batch`.
    """
    counts = (episodes, parallel, 1 if max_steps is None else max_steps)
    require(min(counts) >= 1, "episodes, parallel and max_steps must be 1 or more.")
    require(min(seed, workers, video_episodes) >= 0, "seed, workers and video_episodes cannot be negative.")
    suffix = os.path.splitext(video)[1].lower() if video else None
    require(suffix in (None, ".mp4", ".gif"), f"The video must end in .mp4 or .gif, not {suffix or 'nothing'}.")
    robot, names, film = policy.robot, Names(policy.robot, rename), Film(policy)
    arguments = {"max_episode_steps": max_steps, **(env_args or {})}
    make: Callable[[], Any] = partial(make_environment, env, arguments) if isinstance(env, str) else env
    if world_model is not None:
        require(env == BUILT_IN, "There is both an --env and a --world_model. Leave one out.")
        require(not workers, "A world model runs in this process. Leave --workers out.")
        from lightning_cosmos.robots.world_model import world_for  # it needs gymnasium

        make, env = world_for(policy, world_model, {"max_steps": max_steps, **(env_args or {})}), "The world model"
    waiting, filmed = iter(range(seed, seed + episodes)), range(seed, seed + video_episodes * bool(video))
    history, workers = 1 + max(robot.past_frames, robot.past_states), min(workers, parallel, episodes)
    running: dict[int, Progress] = {}
    finished: dict[int, Progress] = {}
    with closing(Environments(make, history, max_steps, filmed, workers)) as environments:
        while len(finished) < episodes:
            running |= environments.advance(
                dict.fromkeys(itertools.islice(waiting, parallel - len(running)), np.empty(0))
            )
            observations = [_observation(report.history, names, robot, task) for report in running.values()]
            _check_fit(observations[0], robot, env)
            seeds = [derive_seed("rollout", episode, report.steps) >> 1 for episode, report in running.items()]
            imagine = any(episode in filmed for episode in running)
            predictions = policy.predict_batch(observations, seed=seeds, imagine=imagine, **planning)
            chunks = {e: each["actions"][: policy.execute] for e, each in zip(running, predictions, strict=True)}
            for (episode, report), prediction in zip(environments.advance(chunks).items(), predictions, strict=True):
                film.add(episode, [names.observation(fields) for fields in report.shown], prediction)
                running[episode] = report
                if report.is_over:
                    finished[episode] = running.pop(episode)._replace(history=[], shown=[])
            if progress:
                progress(len(finished), sum(report.steps for report in [*running.values(), *finished.values()]))
    results = _summary(dict(sorted(finished.items())))
    if world_model is not None:
        results |= dict.fromkeys(("mean_best_reward", "mean_best_reward_interval", "mean_return"))
    if video and (frames := film.frames()) is not None:
        try:
            storage.write_bytes(video, encode_media(frames, str(suffix), robot.fps or 10, OUTPUT_MARK))
            results["video"] = storage.redact(os.fspath(video))
        except OSError as error:  # the scores took long, and must not go with it
            log.warning(f"cannot write {storage.redact(os.fspath(video))} ({error}). Choose another place.")
    return results


def _observation(history: Sequence[Mapping[str, Any]], names: Names, robot: Robot, task: str | None) -> dict[str, Any]:
    steps = [names.observation(fields) for fields in history]
    observation = steps[-1] | ({} if task is None else {TASK: task})
    for features, past in ((robot.cameras, robot.past_frames), (robot.state, robot.past_states)):
        stacks = [name for name in features if past and name in observation]
        observation |= {name: np.stack([step[name] for step in steps[-1 - past :]]) for name in stacks}
    return observation


def _check_fit(observation: Mapping[str, Any], robot: Robot, env: Any) -> None:
    try:
        as_batch([observation], robot, None)
    except InputError as error:
        name = env if isinstance(env, str) else "The environment"
        raise InputError(f"{name} does not fit this policy. {error} See --env, --rename and --task.") from error


def wilson_interval(rate: float, count: int) -> list[float]:
    pull = _Z**2 / count
    centre, spread = rate + pull / 2, math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return [max((centre - spread) / (1 + pull), 0.0), min((centre + spread) / (1 + pull), 1.0)]


def _summary(finished: Mapping[int, Progress]) -> dict[str, Any]:
    reports, count = finished.values(), len(finished)
    is_told = any(report.success is not None for report in reports)
    rate = sum(bool(report.success) for report in reports) / count if is_told else None
    best = np.array([report.best_reward for report in reports])
    random = np.random.default_rng(0)  # a bootstrap, as rewards crowd at their maximum
    means = [random.choice(best, count).mean() for _ in range(_RESAMPLINGS)]
    return {
        "episodes": count,
        "success_rate": rate,
        "success_rate_interval": None if rate is None else wilson_interval(rate, count),
        "mean_best_reward": float(best.mean()),
        "mean_best_reward_interval": np.quantile(means, [0.025, 0.975]).tolist() if count > 1 else None,
        "mean_return": sum(report.total_reward for report in reports) / count,
        "mean_steps": sum(report.steps for report in reports) / count,
        "per_episode": [
            {
                "seed": seed,
                "success": r.success,
                "best_reward": r.best_reward,
                "return": r.total_reward,
                "steps": r.steps,
            }
            for seed, r in finished.items()
        ],
    }


def describe_results(results: Mapping[str, Any]) -> str:
    parts = []
    for key, name, form in (("success_rate", "success", ".1%"), ("mean_best_reward", "mean best reward", ".3f")):
        if results[key] is not None:
            bounds = results[f"{key}_interval"]
            interval = f" (95% interval {bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else ""
            parts.append(f"{name} {results[key]:{form}}{interval}")
    return f"{results['episodes']} episodes: {', '.join(parts) or 'no scores, as a world model has no reward'}"
