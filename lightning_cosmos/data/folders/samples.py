"""A folder's clips and images as samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cachetools import FIFOCache
from torch import Tensor

from lightning_cosmos import contracts
from lightning_cosmos.data.folders.buckets import Bucket, BucketTable
from lightning_cosmos.data.folders.embeddings import read_embedding
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.source import SampleSource, require_folder
from lightning_cosmos.data.text_rows import with_rows
from lightning_cosmos.media.frames import read_frames, resampled_length, source_indices


@dataclass(frozen=True)
class ClipSettings:
    num_frames: int
    height: int
    width: int
    fps: float | None
    stride: int | None  # None: each clip starts where the one before ends
    buckets: BucketTable | None = None

    def bucket(self, entry: Entry) -> Bucket:
        """The size and length that this file trains at."""
        if self.buckets:
            return self.buckets.bucket(entry)
        return Bucket(self.width, self.height, 1 if entry.kind == "image" else self.num_frames)

    def clip_format(self, entry: Entry) -> tuple[int, int, int, float]:
        """Frames, height, width and frame rate, as a model gets them."""
        width, height, frames = self.bucket(entry)
        return frames, height, width, float(np.float32(self.fps or entry.fps))

    def starts(self, entry: Entry) -> range:
        """The frames at which a clip of this file may start."""
        if entry.kind == "image":
            return range(1)
        frames = self.bucket(entry).frames
        return range(0, resampled_length(entry, self.fps) - frames + 1, self.stride or frames)


class FolderSamples(SampleSource):
    def __init__(
        self,
        files: Any,
        entries: list[Entry],
        text_length: int,
        folder: str,
        padded_length: Callable[[int], int] | None = None,
    ) -> None:
        """`files` is a `FileSamples` or a `LatentCache`, which reads from `folder`.

        With `padded_length`, a batch's texts get that many rows for the longest, in place of `text_length`.
        """
        self.padded_length = padded_length
        self.files, self.entries, self.text_length, self.folder = files, entries, text_length, folder

    def __len__(self) -> int:
        return len(self.entries)

    def indices(self) -> list[Entry]:
        return self.entries

    def bucket(self, entry: Entry) -> str:
        settings = self.files.settings
        return settings.bucket(entry).name if settings.buckets else entry.kind

    def name(self, entry: Entry) -> str:
        return entry.path

    def version(self, entry: Entry) -> str:
        return f"{entry.digest}\0{entry.caption}"

    def require_present(self) -> None:
        require_folder(self.folder)

    def load(self, entry: Entry, seed: int) -> dict[str, Any]:
        settings = self.files.settings
        starts = settings.starts(entry)
        clip, text = self.files.load(entry, starts[contracts.derive_seed(seed, "start") % len(starts)])
        is_image = settings.bucket(entry).frames == 1 if settings.buckets else entry.kind == "image"
        if text is not None and not self.padded_length:
            text = with_rows(text, self.text_length)
        return {
            **({contracts.IMAGES: clip.squeeze(1)} if is_image else {contracts.VIDEO: clip}),
            **({contracts.SAMPLE_BUCKET: self.bucket(entry)} if settings.buckets else {}),
            **({} if text is None else {contracts.TEXT_EMBEDDINGS: text}),
            contracts.CAPTION: entry.caption,
            contracts.FPS: torch.tensor(settings.fps or entry.fps),
        }

    def collate(self, key: str, values: list[Any]) -> Any:
        if key == contracts.TEXT_EMBEDDINGS and self.padded_length:
            rows = self.padded_length(max(map(len, values)))
            values = [with_rows(text, rows) for text in values]
        return super().collate(key, values)


def _bytes_held(frame: np.ndarray) -> int:
    return frame.nbytes + 400  # with its key


class FileSamples:
    """Decodes on demand, and keeps the most recent frames: a small data set is then decoded only once."""

    def __init__(self, root: str, settings: ClipSettings, cache_bytes: int = 0, embeddings: bool = True) -> None:
        self.root, self.settings, self.embeddings = root, settings, embeddings
        self._frames: FIFOCache = FIFOCache(cache_bytes, _bytes_held)

    def pixels(self, entry: Entry, start: int) -> Tensor:
        location, settings = f"{self.root}/{entry.path}", self.settings
        width, height, length = settings.bucket(entry)
        indices = [0] if entry.kind == "image" else source_indices(location, start, length, settings.fps)
        keys = [(entry.path, index) for index in indices]
        if all(key in self._frames for key in keys):
            frames = np.stack([self._frames[key] for key in keys])
        else:
            frames = read_frames(location, indices, (height, width))
            if len(keys) * _bytes_held(frames[0]) <= self._frames.maxsize:
                self._frames.update((key, frame.copy()) for key, frame in zip(keys, frames, strict=True))
        return torch.from_numpy(np.array(frames.transpose(3, 0, 1, 2), order="C"))

    def text(self, entry: Entry) -> Any:
        """Its precomputed embedding, or else its caption."""
        return torch.tensor(read_embedding(f"{self.root}/{entry.embedding}")) if entry.embedding else entry.caption

    def load(self, entry: Entry, start: int) -> tuple[Tensor, Tensor | None]:
        return self.pixels(entry, start), self.text(entry) if self.embeddings and entry.embedding else None
