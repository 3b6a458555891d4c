"""Arrays of an HDF5 file. Opening one is cheap, so none stays open, and forking is safe."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lightning_cosmos.data.episodes.parts import COPY_AGAIN, Stream, finite
from lightning_cosmos.errors import explained, optional_import
from lightning_cosmos.media.pictures import check_pixels, decode_image
from lightning_cosmos.storage.reading import Source, UnreadableFile

h5py = optional_import("h5py", "robots")


@contextmanager
def open_file(source: Source) -> Iterator[Any]:
    flaws = (OSError, KeyError, RuntimeError, ValueError, TypeError, IndexError, AttributeError)  # h5py has no own
    damaged = explained(UnreadableFile, "the HDF5 file is damaged or unfinished", COPY_AGAIN, flaws)
    with damaged, h5py.File(Stream(source), "r") as file:
        yield file


def array(file: Any, key: str) -> Any:
    if not isinstance(found := file.get(key), h5py.Dataset):
        raise UnreadableFile(f"it has no array {key}; convert the episode again")
    if found.external or found.is_virtual:
        raise UnreadableFile(f"the data of {key} lies in other files; copy it in with `h5repack -l CONTI`")
    return found


def numbers(file: Any, key: str) -> np.ndarray:
    return finite(key, np.asarray(array(file, key)[()]))


def pictures(file: Any, key: str, rows: Sequence[int]) -> Iterator[np.ndarray]:
    stored = array(file, key)
    if stored.ndim in (1, 2):  # encoded, and perhaps padded to one length
        yield from (decode_image(bytes(stored[row])) for row in rows)
        return
    if stored.dtype != np.uint8 or stored.ndim != 4 or stored.shape[3] != 3 or not stored.size:
        raise UnreadableFile(f"{key} is {stored.dtype} {stored.shape}; store it as uint8 RGB (steps, height, width, 3)")
    check_pixels(*stored.shape[1:3])
    # A chunk is unpacked as a whole, and often spans many steps, so nearby rows are read together.
    span = stored.chunks[0] if stored.chunks else 1
    for block in np.split(np.asarray(rows), np.flatnonzero(np.diff(np.asarray(rows) // span)) + 1):
        yield from stored[block[0] : block[-1] + 1][block - block[0]]


def text(value: Any) -> str:
    """Of an attribute or a cell, which may be bytes, or an array of one."""
    value = np.asarray(value).item()
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
