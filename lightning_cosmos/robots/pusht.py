"""PushT's demonstrations as a dataset of pictures, drawn by the simulator that the policy will act in."""

import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.writing import write_episodes
from lightning_cosmos.errors import InputError, explained, optional_import, require
from lightning_cosmos.robots.environments import make_environment

ENVIRONMENT = "gym_pusht/PushT-v0"
TASK = "Push the T-shaped block onto the T-shaped target."
_FPS = 10


def build_pusht(demonstrations: storage.Location, out: storage.Location) -> int:
    """Returns the number of episodes."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    optional_import("gym_pusht", "pusht")
    remedy = "Give an .npz with `state` (steps, 5), `action` (steps, 2) and `episode_ends`."
    with explained(InputError, f"Cannot read {demonstrations}", remedy):
        arrays = np.load(io.BytesIO(storage.read_bytes(demonstrations)))
        states, actions, ends = (arrays[name] for name in ("state", "action", "episode_ends"))
        is_whole = (
            states.shape == (ends[-1], 5) and actions.shape == (ends[-1], 2) and np.diff(ends, prepend=0).min() > 0
        )
    require(
        is_whole, f"{demonstrations} has states {states.shape}, actions {actions.shape} and ends {ends[-1]}. {remedy}"
    )
    episodes = list(zip(np.split(states, ends[:-1]), np.split(actions, ends[:-1]), strict=True))
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn")) as pool:
        try:
            write_episodes(out, pool.map(_drawn, episodes), fps=_FPS)
        finally:
            pool.shutdown(cancel_futures=True)
    return len(episodes)


def _place(simulator: Any, state: np.ndarray) -> None:
    """Its own `reset_to_state` turns the block after placing it, which moves it."""
    simulator.agent.position = state[:2].tolist()
    simulator.block.angle = float(state[4])
    simulator.block.position = state[2:4].tolist()
    for body in (simulator.agent, simulator.block):
        simulator.space.reindex_shapes_for_body(body)


def _drawn(episode: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
    (states, actions), simulator, pictures = episode, make_environment(ENVIRONMENT, {}).unwrapped, []
    simulator.reset(seed=0)
    for state in states:
        _place(simulator, state)
        pictures.append(simulator.get_obs()["pixels"])
    return {
        "observation.image": np.array(pictures),
        "observation.state": states[:, :2],
        "action": actions,
        "task": TASK,
    }
