"""Where an episode's numbers and pictures lie in a dataset's files, and opening those files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes.records import Episode
from lightning_cosmos.media.pictures import Size
from lightning_cosmos.media.signatures import family_of
from lightning_cosmos.storage.reading import Source, UnreadableFile

COPY_AGAIN = "copy or download the file again"


class Part(NamedTuple):
    """Step i of an episode is row or frame `first + i * stride` of a file."""

    kind: str  # "parquet", "hdf5", "bridge" or "video"
    path: str  # relative to the dataset
    stamp: str
    keys: tuple[str, ...] = ()  # the columns or arrays
    first: int = 0
    stride: int = 1


class Camera(NamedTuple):
    part: Part
    size: Size
    digest: str


class Found(NamedTuple):
    """An episode whose files have been read. Indexing gives it its version."""

    episode: Episode
    numbers: Part  # its keys are those of the actions, then those of the state
    actions: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    cameras: dict[str, Camera]
    notes: list[str]  # warnings, which are counted over the episodes


@contextmanager
def opened(root: str, path: str, stamp: str | None = None) -> Iterator[Source]:
    """Errors name the file. With `stamp`, a file that has changed is refused, as its rows may have moved."""
    try:
        with Source(storage.join(root, path)) as source:
            if stamp not in (None, source.stamp):
                raise UnreadableFile("it has changed since the dataset was indexed; start again")
            yield source
    except UnreadableFile as error:
        raise type(error)(f"{path}: {error}") from error


def require_listed(path: str, files: dict[str, str]) -> None:
    """Only listed files are opened, so a missing one is no outage, and metadata cannot name one elsewhere."""
    if path not in files:
        raise UnreadableFile(f"{path} is missing from the dataset; {COPY_AGAIN}")


def finite(name: str, values: np.ndarray) -> np.ndarray:
    """A feature as float32 (steps, width)."""
    if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
        raise UnreadableFile(f"{name} holds no numbers; choose another feature, or record the episode again")
    with np.errstate(over="ignore"):
        values = values.reshape(len(values), -1).astype(np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
        raise UnreadableFile(f"{name} is NaN or infinite at step {bad[0]}; mend or remove the episode")
    return values


class Stream(io.RawIOBase):
    """A source as the file object that pyarrow and h5py want."""

    def __init__(self, source: Source) -> None:
        family_of(source)  # names empty files, Git LFS pointers and web pages
        self._source = source

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(size)
        self._source.raise_failure()
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
