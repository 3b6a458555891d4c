"""A stretch of an episode as a world model's sample: a clip with its cameras tiled, and the actions in between."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from lightning_cosmos import contracts, storage
from lightning_cosmos import robot as keys
from lightning_cosmos.data.episodes import bridge
from lightning_cosmos.data.episodes.cache import EpisodeCache
from lightning_cosmos.data.episodes.mixture import Step
from lightning_cosmos.data.episodes.poses import POSE_WIDTH, relative_actions
from lightning_cosmos.data.episodes.records import EpisodeDataset
from lightning_cosmos.data.episodes.samples import EpisodeSamples
from lightning_cosmos.errors import listed, require
from lightning_cosmos.robot import Robot

_SURVEYED_EPISODES = 128
_STEPS_TRIED = 16


class Contrast(NamedTuple):
    """A validation sample, with the one whose actions it is also scored on."""

    step: Step
    other: Step


def contrasted(scored: Sequence[Step], every: Sequence[Step]) -> list[Contrast]:
    """`scored` are the first of `every`. The other is of another episode, where there is one."""

    def other(place: int) -> Step:
        later = [every[(place + ahead) % len(every)] for ahead in range(1, _STEPS_TRIED)]
        return next((step for step in later if step.episode != scored[place].episode), later[0])

    return [Contrast(step, other(place)) for place, step in enumerate(scored)]


def tiled(views: Sequence[np.ndarray], robot: Robot) -> np.ndarray:
    """Each camera's (..., H, W) as one picture, row by row. A cell that is left over is black."""
    rows, columns = robot.grid
    cells = [*views, *[np.zeros_like(views[0])] * (rows * columns - len(views))]
    return np.block([cells[row * columns : (row + 1) * columns] for row in range(rows)])


def untiled(frame_CHW: np.ndarray, robot: Robot) -> dict[str, np.ndarray]:
    """Each camera's picture, (H, W, 3)."""
    rows, columns = robot.grid
    cells = [cell for row in np.split(frame_CHW.transpose(1, 2, 0), rows) for cell in np.split(row, columns, axis=1)]
    return {camera: cell.copy() for camera, cell in zip(robot.cameras, cells, strict=False)}


class ClipSamples(EpisodeSamples):
    """Every stretch that lies wholly within an episode: past its end, actions would seem to have no effect."""

    def __init__(
        self,
        datasets: Sequence[EpisodeDataset],
        robot: Robot,
        relative_poses: str | None,
        *,
        cache: EpisodeCache | None,
        memory_bytes: int,
    ) -> None:
        problem = "A clip starts from one frame, so it has no data.past_frames or data.past_states"
        require(not robot.past_frames and not robot.past_states, f"{problem}. Leave them out.")
        self._span = robot.chunk_size * robot.frame_stride
        for dataset in datasets:
            _drop_short_episodes(dataset, self._span + 1)
        self.has_poses_as_actions = all(dataset.format == bridge.FORMAT for dataset in datasets)
        if relative_poses := relative_poses or ("euler" if self.has_poses_as_actions else None):
            _check_poses(datasets[0])
            robot = dataclasses.replace(robot, relative_poses=relative_poses, action_features=[])
        super().__init__(datasets, robot, gamma=1, future_pictures=False, cache=cache, memory_bytes=memory_bytes)
        self.numbers = {self.name(index): index for index in range(len(self))}
        self.robot = self._with_statistics()

    def surveyed(self) -> list[int]:
        """A bounded choice of the episodes, the same on every rank."""
        return sorted(range(len(self)), key=lambda index: contracts.derive_seed(self.name(index)))[:_SURVEYED_EPISODES]

    def _with_statistics(self) -> Robot:
        """The index has no quantiles, and nothing on relative poses."""
        surveyed = self.surveyed()
        parts = {
            "actions": np.concatenate([self.actions(index, 0, self.length(index)) for index in surveyed]),
            "proprio": np.concatenate([self.steps(index).state for index in surveyed]),
        }
        statistics, actions = dict(self.robot.statistics), parts["actions"].astype(np.float64)
        for (part, rows), percent in itertools.product(parts.items(), (1, 99)):
            statistics[f"{part}_q{percent:02d}"] = [float(np.percentile(column, percent)) for column in rows.T]
        for name in ("min", "max", "mean", "std", "median") if self.robot.relative_poses else ():
            statistics[f"actions_{name}"] = getattr(np, name)(actions, axis=0).tolist()
        return dataclasses.replace(self.robot, action_width=actions.shape[1], statistics=statistics)

    def name(self, index: int | Step | Contrast) -> str:
        return super().name(index.step if isinstance(index, Contrast) else index)

    def origin(self, step: Step | Contrast) -> str:
        return super().origin(step.step if isinstance(step, Contrast) else step)

    def starts(self, index: int) -> int:
        return super().starts(index) - self._span

    def length(self, index: int) -> int:
        """The frames of a whole episode, after its first."""
        return (self.recordings[index][1].frames - 1) // self.robot.frame_stride

    def actions(self, index: int, start: int, frames: int) -> np.ndarray:
        robot, steps = self.robot, self.steps(index)
        end = start + frames * robot.frame_stride
        if robot.relative_poses:
            return relative_actions(steps.state[start : end + 1 : robot.frame_stride], robot.relative_poses)
        return steps.actions[start:end].copy()

    def clip(self, index: int, start: int, frames: int) -> dict[str, Any]:
        """With so many frames after the one of the step `start`."""
        robot = self.robot
        moments = list(range(start, start + frames * robot.frame_stride + 1, robot.frame_stride))
        views = [np.stack(self._views(index, camera, moments), axis=1) for camera in robot.cameras]
        return {
            contracts.VIDEO: torch.from_numpy(tiled(views, robot)),
            contracts.CAPTION: self.recordings[index][1].task,
            keys.ACTIONS: torch.from_numpy(self.actions(index, start, frames)),
            keys.PROPRIO: torch.from_numpy(self.steps(index).state[start : start + 1].copy()),
        } | ({contracts.FPS: np.float32(robot.frame_rate)} if robot.frame_rate else {})

    def load(self, step: Step | Contrast, seed: int) -> dict[str, Any]:
        if not isinstance(step, Contrast):
            return self.clip(step.episode, step.t, self.robot.chunk_size)
        others = self.actions(step.other.episode, step.other.t, self.robot.chunk_size)
        return self.load(step.step, seed) | {keys.OTHER_ACTIONS: torch.from_numpy(others)}

    def long_clip(self, name: str, frames: int) -> dict[str, Any]:
        """It starts earlier than the sample of that name, if the episode would end too soon."""
        episode, _, t = name.rpartition("#")
        index = self.numbers[episode]
        frames = min(frames, self.length(index))
        latest = self.recordings[index][1].frames - 1 - frames * self.robot.frame_stride
        return default_collate([self.clip(index, min(int(t), latest), frames)])


def _drop_short_episodes(dataset: EpisodeDataset, steps: int) -> None:
    short = [episode.name for episode in dataset.episodes if episode.frames < steps]
    remedy = "Lower --data.chunk_size or --data.frame_stride"
    longest = f"the longest episode of {storage.redact(dataset.root)} has {max(e.frames for e in dataset.episodes)}"
    require(len(short) < len(dataset.episodes), f"A clip spans {steps} steps, and {longest}. {remedy}.")
    if short:
        count = f"{len(short):,} of {len(dataset.episodes):,} episodes ({listed(short, 2)})"
        dataset.warnings.append(f"{count} are shorter than a clip's {steps} steps, and are left out. {remedy} for them")
        dataset.episodes = [episode for episode in dataset.episodes if episode.frames >= steps]


def _check_poses(dataset: EpisodeDataset) -> None:
    state, width = listed(dataset.state_widths) or "nothing", sum(dataset.state_widths.values())
    wanted = "data.relative_poses needs x, y, z, roll, pitch, yaw and gripper for each arm"
    problem = f"{wanted}, and the state has {width} numbers, from {state}"
    require(width and width % POSE_WIDTH == 0, f"{problem}. Choose its features with --data.state.")
    names = [name for feature in dataset.state_widths for name in (feature, *dataset.dimension_names.get(feature, ()))]
    if odd := [name for name in names if any(word in name.lower() for word in ("joint", "shoulder", "elbow", "quat"))]:
        dataset.warnings.append(f"{wanted}, and the state has {listed(odd, 3)}; check --data.state")
