"""The built-in robot world: move a gripper to the disc of the named colour, and close it there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.records import INFO_FILE
from lightning_cosmos.data.episodes.writing import write_episodes
from lightning_cosmos.errors import RunError, explained
from lightning_cosmos.robot import TASK

CAMERA, STATE = "observation.images.top", "observation.state"
SIZE, FPS, MAX_STEPS = 32, 10, 50

_COLOURS = {"red": (235, 50, 50), "green": (50, 215, 70), "blue": (60, 100, 250)}
_TABLE, _OPEN, _CLOSED = (25, 25, 32), (240, 240, 240), (250, 220, 60)
_DISC_RADIUS, _GRIPPER_RADIUS, _SPEED = 0.09, 0.05, 0.05  # as shares of the table's side
_STEPS_TO_GRASP, _STEPS_OF_PLAY = 3, 40


class ReachWorld:
    """An action is the velocity (x, y), each from -1 to 1, and the gripper, which closes above 0."""

    def __init__(self, random: np.random.Generator) -> None:
        while True:
            places = random.uniform(0.15, 0.85, (1 + len(_COLOURS), 2))
            if min(np.linalg.norm(a - b) for n, a in enumerate(places) for b in places[:n]) > 2.5 * _DISC_RADIUS:
                break
        self.gripper, self.discs = places[0], dict(zip(_COLOURS, places[1:], strict=True))
        self.colour = list(_COLOURS)[random.integers(len(_COLOURS))]
        self.is_closed, self.held_for = False, 0

    @property
    def offset(self) -> np.ndarray:
        return self.discs[self.colour] - self.gripper

    @property
    def has_succeeded(self) -> bool:
        return self.held_for >= _STEPS_TO_GRASP

    def step(self, action: np.ndarray) -> None:
        self.gripper = (self.gripper + _SPEED * np.clip(action[:2], -1, 1)).clip(0, 1)
        self.is_closed = bool(action[2] > 0)
        self.held_for = self.held_for + 1 if self.is_closed and np.linalg.norm(self.offset) < _DISC_RADIUS else 0

    def observation(self) -> dict[str, Any]:
        axis, picture = (np.arange(SIZE) + 0.5) / SIZE, np.full((SIZE, SIZE, 3), _TABLE, float)
        shapes = [(self.discs[name], _DISC_RADIUS, colour) for name, colour in _COLOURS.items()]
        for (x, y), radius, colour in [*shapes, (self.gripper, _GRIPPER_RADIUS, _CLOSED if self.is_closed else _OPEN)]:
            cover = np.clip((radius - np.hypot(axis - x, axis[:, None] - y)) * SIZE + 0.5, 0, 1)[..., None]
            picture += cover * (colour - picture)
        state = np.array([*self.gripper, self.is_closed], np.float32)
        return {CAMERA: picture.round().astype(np.uint8), STATE: state, TASK: f"pick up the {self.colour} disc"}

    def expert_action(self) -> np.ndarray:
        distance = np.linalg.norm(self.offset)
        return np.array([*self.offset / max(distance, _SPEED), 1 if distance < _DISC_RADIUS / 2 else -1], np.float32)


def demonstration(seed: int) -> dict[str, Any]:
    random = np.random.default_rng([seed, 1])  # never the scene of a rollout's seed
    world, rows = ReachWorld(random), []
    while not world.has_succeeded:
        rows.append({**world.observation(), "action": (action := world.expert_action())})
        world.step(action + random.normal(0, (0.2, 0.2, 0)))  # a shaky arm, so that there are corrections to learn
    return _as_episode(rows)


def play(seed: int) -> dict[str, Any]:
    """Aimless moves, recorded as they were made. An expert's can be guessed from the picture, and so be ignored."""
    random = np.random.default_rng([seed, 2])
    world, rows, action = ReachWorld(random), list[dict[str, Any]](), np.zeros(3)
    while len(rows) < _STEPS_OF_PLAY:
        if not rows or random.random() < 0.3 or abs(world.gripper - 0.5).max() > 0.5 - _SPEED:
            offset = random.uniform(0.1, 0.9, 2) - world.gripper
            speed = random.choice([0, random.random(), 1], p=[0.1, 0.2, 0.7])
            action = np.array([*speed * offset / np.linalg.norm(offset), random.choice([-1, 1])], np.float32)
        rows.append({**world.observation(), "action": action})
        world.step(action)
    return _as_episode(rows)


def _as_episode(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: [row[name] for row in rows] for name in (CAMERA, STATE, "action")} | {TASK: rows[0][TASK]}


def write_demonstrations(folder: str, episodes: int, episode_of: Callable[[int], Any] = demonstration) -> str:
    """They are always the same, and are written once."""
    with explained(RunError, f"Cannot write the demo data to {folder}", "Check free space and your access.", OSError):
        if not storage.exists(storage.join(folder, INFO_FILE)):
            write_episodes(folder, map(episode_of, range(episodes)), fps=FPS)
    return folder
