"""An indexed dataset of any format, read part by part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lightning_cosmos.data.episodes.frames import stretched
from lightning_cosmos.data.episodes.parts import Part, opened
from lightning_cosmos.data.episodes.records import Episode, EpisodeDataset, Skipped, Steps, Summary
from lightning_cosmos.errors import listed, require
from lightning_cosmos.media.frames import read_source_frames
from lightning_cosmos.media.pictures import Size, decode_image


@dataclass(eq=False, repr=False)
class IndexedDataset(EpisodeDataset):
    root: str
    format: str
    fps: float | None
    cameras: dict[str, Size]
    state_widths: dict[str, int]
    action_widths: dict[str, int]
    dimension_names: dict[str, list[str]]
    skipped: list[Skipped]
    warnings: list[str]
    obstacles: list[str]  # what stops training, but not a report
    action_summary: Summary
    state_summary: Summary
    episodes: list[Episode] = field(default_factory=list)
    parts: dict[str, tuple[Part, ...]] = field(default_factory=dict)  # by episode: its numbers, then its cameras

    def steps(self, episode: Episode) -> Steps:
        part = self.parts[episode.name][0]
        with opened(self.root, part.path, part.stamp) as source:
            if part.kind == "parquet":
                from lightning_cosmos.data.episodes.parquet import open_table

                with open_table(source) as table:
                    values = [table.numbers(key, part.first, episode.frames) for key in part.keys]
            elif part.kind == "bridge":
                from lightning_cosmos.data.episodes.bridge import features_of, read_annotation

                values = list(map(features_of(read_annotation(source)).__getitem__, part.keys))
            else:
                from lightning_cosmos.data.episodes import hdf5

                with hdf5.open_file(source) as file:
                    values = [hdf5.numbers(file, key) for key in part.keys]
        widths = [*self.action_widths.values(), *self.state_widths.values()]
        values = [value[:, :width] for value, width in zip(values, widths, strict=True)]  # RoboCasa stores more
        split = len(self.action_widths)
        return Steps(joined(values[:split], episode.frames), joined(values[split:], episode.frames))

    def pictures(self, episode: Episode, camera: str, frames: Sequence[int]) -> np.ndarray:
        require(camera in self.cameras, f"there is no camera {camera}; the dataset has {listed(self.cameras)}")
        in_order = all(a <= b for a, b in pairwise([0, *frames, episode.frames - 1]))
        require(len(frames) and in_order, f"frames must be non-decreasing numbers from 0 to {episode.frames - 1}")
        part, size = self.parts[episode.name][1 + list(self.cameras).index(camera)], self.cameras[camera]
        rows = [part.first + int(frame) * part.stride for frame in frames]
        with opened(self.root, part.path, part.stamp) as source:
            if part.kind == "video":
                clip = read_source_frames(source, rows)
                return clip if clip.shape[1:3] == size else _stacked(clip, len(rows), size)
            if part.kind == "parquet":
                from lightning_cosmos.data.episodes.parquet import open_table

                with open_table(source) as table:
                    return _stacked(map(decode_image, table.encoded_pictures(part.keys[0], rows)), len(rows), size)
            from lightning_cosmos.data.episodes import hdf5

            with hdf5.open_file(source) as file:
                return _stacked(hdf5.pictures(file, part.keys[0], rows), len(rows), size)


def joined(features: Iterable[np.ndarray], steps: int) -> np.ndarray:
    return np.concatenate([np.empty((steps, 0), np.float32), *features], axis=1)


def _stacked(pictures: Iterable[np.ndarray], count: int, size: Size) -> np.ndarray:
    """A picture of another size than its camera's usual one is stretched to that."""
    clip = np.empty((count, *size, 3), np.uint8)
    for slot, picture in enumerate(pictures):
        clip[slot] = stretched(picture, *size)
    return clip
