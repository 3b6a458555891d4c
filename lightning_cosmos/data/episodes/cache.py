"""What `cosmos prepare` keeps of robot data: the tasks' embeddings and, if asked, the decoded pictures.

Latents are not kept, as augmentation gives every sample other ones.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_cosmos.data.cache import FAILED, REPAIR, TensorCache, key
from lightning_cosmos.data.episodes.frames import read_stretched
from lightning_cosmos.data.episodes.records import Episode, EpisodeDataset
from lightning_cosmos.data.episodes.task_embeddings import trimmed
from lightning_cosmos.errors import InputError, log, printable, require

Recording = tuple[EpisodeDataset, Episode]


class EpisodeCache(TensorCache):
    def __init__(self, folder: str, size: tuple[int, int], has_frames: bool, text_encoder: str | None) -> None:
        """`text_encoder` is a fingerprint."""
        options = {"data.height": size[0], "data.width": size[1], "data.cache_frames": has_frames}
        super().__init__(folder, {**options, "model.text_encoder": text_encoder})
        self.size, self.has_frames, self.text_encoder = size, has_frames, text_encoder

    def text_name(self, task: str) -> str:
        return f"text/{key(self.text_encoder, task)}.safetensors"

    def frames_name(self, episode: Episode, camera: str) -> str:
        return f"frames/{key(episode.name, episode.version, camera, *self.size)}.rgb"

    def pictures(self, episode: Episode, camera: str, frames: Sequence[int]) -> np.ndarray:
        """Each frame is stored with its CRC-32 after it, so that one can be read and checked alone."""
        name, size = self.frames_name(episode, camera), 3 * self.size[0] * self.size[1] + 4
        runs = [frames] if isinstance(frames, range) else [range(frame, frame + 1) for frame in frames]
        data = b"".join(self.read_file(name, run[0] * size, (run[-1] + 1) * size) for run in runs)
        require(len(data) == len(frames) * size, f"{self.folder}/{name} is cut short. {REPAIR}")
        rows = np.frombuffer(data, np.uint8).reshape(-1, size)
        require((_sealed(rows[:, :-4]) == rows).all(), f"{self.folder}/{name} is damaged. {REPAIR}")
        return rows[:, :-4].reshape(-1, 3, *self.size)

    def write(self, name: str, tensor: Tensor) -> None:
        if name.startswith("frames/"):
            self.write_file(name, _sealed(tensor.flatten(1).numpy()).tobytes())
        else:
            super().write(name, tensor)

    def read(self, name: str) -> Tensor:
        if not name.startswith("frames/"):
            return super().read(name)
        episode, camera = self._wanted[name]
        return torch.tensor(self.pictures(episode, camera, range(episode.frames)))

    def require_complete(self, recordings: Sequence[Recording], cameras: Sequence[str]) -> None:
        present = self.present()
        for _, episode in recordings:
            names = [self.text_name(episode.task)] * bool(self.text_encoder)
            names += [self.frames_name(episode, camera) for camera in cameras if self.has_frames]
            if any(name not in present and name + FAILED not in present for name in names):
                raise self.stale(f"episodes such as {printable(episode.name)}")

    def prepare(
        self,
        datasets: Sequence[EpisodeDataset],
        encoder: Any,
        device: torch.device,
        share: tuple[int, int],
        workers: int,
    ) -> None:
        if encoder is None and not self.has_frames:
            raise InputError(
                "There is nothing to cache. Give the model a text encoder, or set --data.cache_frames true."
            )
        self.write_options()
        recordings = [(dataset, episode) for dataset in datasets for episode in dataset.episodes]
        if encoder is not None:
            texts = {self.text_name(e.task): (e.name, partial(str, e.task)) for _, e in recordings}
            self.fill("Tasks", texts, lambda task: trimmed(encoder.encode_one(task, device)), share)
        if self.has_frames:
            views = {self.frames_name(e, camera): (d, e, camera) for d, e in recordings for camera in d.cameras}
            self._wanted = {name: (episode, camera) for name, (_, episode, camera) in views.items()}
            readers = {
                name: (
                    episode.name,
                    partial(read_stretched, dataset, episode, camera, range(episode.frames), self.size),
                )
                for name, (dataset, episode, camera) in views.items()
            }
            self.fill("Pictures", readers, torch.as_tensor, share, workers)
        log.info(f"{'The' if share[1] == 1 else 'This share of the'} cache is ready: {self.folder}")


class CachedTasks(Mapping[str, Tensor]):
    def __init__(self, cache: EpisodeCache, tasks: set[str]) -> None:
        self.cache, self.tasks = cache, tasks

    def __getitem__(self, task: str) -> Tensor:
        return self.cache.read(self.cache.text_name(task))

    def __contains__(self, task: object) -> bool:
        return task in self.tasks

    def __iter__(self) -> Iterator[str]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)


def _sealed(frames_NM: np.ndarray) -> np.ndarray:
    checksums = np.array([zlib.crc32(frame) for frame in frames_NM], "<u4")
    return np.concatenate([frames_NM, checksums.view(np.uint8).reshape(-1, 4)], axis=1)
