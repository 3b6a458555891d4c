"""One step of an episode as a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from lightning_cosmos import contracts
from lightning_cosmos import robot as keys
from lightning_cosmos.data.episodes.cache import EpisodeCache, Recording
from lightning_cosmos.data.episodes.frames import read_stretched
from lightning_cosmos.data.episodes.mixture import Step
from lightning_cosmos.data.episodes.records import EpisodeDataset, Steps
from lightning_cosmos.data.source import SampleSource, require_folder
from lightning_cosmos.robot import Robot

_KEPT_STEP_BYTES = 32 << 20


def future_value(frames: int, future: int, gamma: float, success: bool) -> float:
    return 2 * success * gamma ** (frames - 1 - future) - 1


class EpisodeSamples(SampleSource):
    """Its indices are episodes, which are held out whole. It loads their `Step`s."""

    def __init__(
        self,
        datasets: Sequence[EpisodeDataset],
        robot: Robot,
        *,
        gamma: float,
        future_pictures: bool,
        cache: EpisodeCache | None,
        memory_bytes: int,
    ) -> None:
        self.datasets, self.robot, self.gamma, self.future_pictures = datasets, robot, gamma, future_pictures
        self.recordings: list[Recording] = [(dataset, episode) for dataset in datasets for episode in dataset.episodes]
        self.cache = cache if cache and cache.has_frames else None
        self._steps: LRUCache = LRUCache(
            _KEPT_STEP_BYTES, lambda steps: min(sum(a.nbytes for a in steps), 1 << 20) + 512
        )
        pictures = sum(episode.frames for _, episode in self.recordings) * len(robot.cameras)
        # Steps come at random, so keeping some of the pictures would seldom help.
        self._keeps_pictures = pictures * 3 * robot.height * robot.width <= memory_bytes
        self._pictures: dict[tuple[int, str], np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.recordings)

    def name(self, index: int | Step) -> str:
        if isinstance(index, Step):
            return f"{self.name(index.episode)}#{index.t}"
        dataset, episode = self.recordings[index]
        return episode.name if dataset is self.datasets[0] else f"{self.datasets.index(dataset)}:{episode.name}"

    def origin(self, step: Step) -> str:
        return self.name(step.episode)

    def version(self, index: int) -> str:
        return self.recordings[index][1].version

    def require_present(self) -> None:
        for folder in [dataset.root for dataset in self.datasets] + ([self.cache.folder] if self.cache else []):
            require_folder(folder)

    def starts(self, index: int) -> int:
        """How many samples an episode has."""
        return self.recordings[index][1].frames

    def steps(self, index: int) -> Steps:
        dataset, episode = self.recordings[index]
        return self._steps.get(index) or self._steps.setdefault(index, dataset.steps(episode))

    def load(self, step: Step, seed: int) -> dict[str, Any]:
        episode, steps, robot, t = self.recordings[step.episode][1], self.steps(step.episode), self.robot, step.t
        last = episode.frames - 1
        future = min(t + robot.chunk_size, last)
        frames = [max(t - back, 0) for back in range(robot.past_frames, -1, -1)] + [future] * self.future_pictures
        views = [self._views(step.episode, camera, frames) for camera in robot.cameras]
        success = not step.is_rollout or not episode.is_rollout or bool(episode.success)
        scores_value = step.is_rollout and contracts.derive_seed(seed, "kind") % 2 == 1
        return {
            contracts.VIDEO: torch.from_numpy(np.stack([v[n] for n in range(len(frames)) for v in views], axis=1)),
            contracts.CAPTION: episode.task,
            keys.ACTIONS: torch.from_numpy(steps.actions.take(range(t, t + robot.chunk_size), 0, mode="clip")),
            keys.PROPRIO: torch.from_numpy(
                steps.state[[max(t - back, 0) for back in range(robot.past_states, -1, -1)]]
            ),
            keys.FUTURE_PROPRIO: torch.from_numpy(steps.state[future].copy()),
            keys.VALUE: np.float32(future_value(episode.frames, future, self.gamma, success)),
            keys.IS_ROLLOUT: step.is_rollout,
            keys.IS_WORLD_MODEL_SAMPLE: step.is_rollout and not scores_value,
            keys.IS_VALUE_SAMPLE: scores_value,
        }

    def _views(self, index: int, camera: str, frames: list[int]) -> Any:
        if not self._keeps_pictures:
            return self._read(index, camera, frames)
        if (index, camera) not in self._pictures:
            self._pictures[index, camera] = self._read(index, camera, range(self.recordings[index][1].frames))
        return [self._pictures[index, camera][frame] for frame in frames]

    def _read(self, index: int, camera: str, frames: Sequence[int]) -> np.ndarray:
        dataset, episode = self.recordings[index]
        if self.cache:
            return self.cache.pictures(episode, camera, frames)
        return read_stretched(dataset, episode, camera, frames, (self.robot.height, self.robot.width))
