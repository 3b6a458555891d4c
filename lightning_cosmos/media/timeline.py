"""A video's seek table: which packet holds which frame, and where decoding can start."""

import hashlib
import io
import os
import threading
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from lightning_cosmos import storage
from lightning_cosmos.storage.reading import Source

FORMAT_VERSION = 1
_MEMORY_BYTES = 64 << 20
# Building a table reads the whole file. Past either size, that costs more than loading a saved table.
_SAVED_FROM_FRAMES = 1000
_SAVED_FROM_BYTES = 8 << 20


class SeekPoint(NamedTuple):
    """A keyframe's packet."""

    first_frame: int  # the first frame that decoding from here gives
    ordinal: int  # its place among the stream's packets
    timestamp: int
    position: int
    size: int


class Timeline(NamedTuple):
    seconds: np.ndarray  # when each frame appears, from 0
    numbers: np.ndarray  # each packet's frame, or -1; empty where timestamps don't tell the display order
    seek_points: np.ndarray  # one SeekPoint a row
    fps: float
    height: int  # as displayed
    width: int
    transpose: bool  # how to turn a decoded frame upright, in this order
    flip_rows: bool
    flip_columns: bool

    def seek_point(self, row: int) -> SeekPoint:
        return SeekPoint(*self.seek_points[row].tolist())

    def row_before(self, frame: int) -> int:
        return max(int(np.searchsorted(self.seek_points[:, 0], frame, side="right")) - 1, 0)


recent_timelines: LRUCache = LRUCache(_MEMORY_BYTES, lambda table: sum(part.nbytes for part in table[:3]) + 2048)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a loader worker could inherit it held
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cached(recent_timelines, lambda source: (source.location, source.stamp), _lock)
def timeline_of(source: Source) -> Timeline:
    name = hashlib.sha256(os.fsencode(source.location)).hexdigest()[:24]
    path = storage.cache_dir("timelines") / f"{name}.npz"
    version = f"{FORMAT_VERSION}-{source.stamp}"
    with suppress(Exception), np.load(io.BytesIO(path.read_bytes())) as saved:  # missing or damaged: build it again
        if saved["version"] == version:
            return Timeline(saved["seconds"], saved["numbers"], saved["seek_points"], *saved["scalars"].item())
    from lightning_cosmos.media.containers import build_timeline  # PyAV loads with the first clip

    timeline = build_timeline(source)
    source.raise_failure()
    if len(timeline.seconds) >= _SAVED_FROM_FRAMES or source.size >= _SAVED_FROM_BYTES:
        seconds, numbers, seek_points, *rest = timeline
        scalars = np.array(tuple(rest), "f8,i8,i8,?,?,?")
        with suppress(OSError), storage.open_atomic(path) as file:
            np.savez(file, version=version, seconds=seconds, numbers=numbers, seek_points=seek_points, scalars=scalars)
    return timeline
