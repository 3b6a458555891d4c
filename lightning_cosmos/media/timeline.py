"""A video's seek table: which packet holds which frame, and where decoding can start."""

import hashlib
import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.storage.reading import Source

FORMAT_VERSION = 1
_MEMORY_BYTES = 64 << 20
_OVERHEAD_BYTES = 2048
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

    @property
    def memory_bytes(self) -> int:
        return self.seconds.nbytes + self.numbers.nbytes + self.seek_points.nbytes + _OVERHEAD_BYTES


class _RecentTimelines:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._tables: OrderedDict[tuple[str, str], Timeline] = OrderedDict()
        self._bytes = 0

    def get(self, source: Source, build: Callable[[Source], Timeline]) -> Timeline:
        key = (source.location, source.stamp)
        with self._lock:
            if key in self._tables:
                self._tables.move_to_end(key)
                return self._tables[key]
        timeline = _load_or_build(source, build)
        with self._lock:
            if key not in self._tables:
                self._tables[key] = timeline
                self._bytes += timeline.memory_bytes
            while self._bytes > _MEMORY_BYTES and len(self._tables) > 1:
                self._bytes -= self._tables.popitem(last=False)[1].memory_bytes
        return timeline


recent_timelines = _RecentTimelines()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=recent_timelines.clear)  # another thread may have held the lock


def _load_or_build(source: Source, build: Callable[[Source], Timeline]) -> Timeline:
    name = hashlib.sha256(os.fsencode(source.location)).hexdigest()[:24]
    path = storage.cache_dir("timelines") / f"{name}.npz"
    version = f"{FORMAT_VERSION}-{source.stamp}"
    with suppress(Exception), np.load(io.BytesIO(path.read_bytes())) as saved:  # missing or damaged: build it again
        if saved["version"] == version:
            return Timeline(saved["seconds"], saved["numbers"], saved["seek_points"], *saved["scalars"].item())
    timeline = build(source)
    source.raise_failure()
    if len(timeline.seconds) >= _SAVED_FROM_FRAMES or source.size >= _SAVED_FROM_BYTES:
        seconds, numbers, seek_points, *rest = timeline
        scalars = np.array(tuple(rest), "f8,i8,i8,?,?,?")
        with suppress(OSError), storage.open_atomic(path) as file:
            np.savez(file, version=version, seconds=seconds, numbers=numbers, seek_points=seek_points, scalars=scalars)
    return timeline
