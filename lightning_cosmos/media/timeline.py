"""A video's seek table: which packet holds which frame, and where decoding can start."""

import hashlib
import io
import json
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from lightning_cosmos import storage
from lightning_cosmos.media.crops import Crop
from lightning_cosmos.storage.reading import Source

FORMAT_VERSION = 2
_MEMORY_BYTES = 64 << 20
# Building a table reads the whole file. Past either size, that costs more than loading a saved table.
_SAVED_FROM_FRAMES = 1000
_SAVED_FROM_BYTES = 8 << 20
_ARRAYS = ("seconds", "numbers", "seek_points")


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
    height: int  # of the first frame, as displayed
    width: int
    crop: Crop = Crop()
    pixel_aspect: float | None = None  # the container's, if it overrules the codec's
    is_revised: bool = False  # earlier releases read other pixels from this file

    def seek_point(self, row: int) -> SeekPoint:
        return SeekPoint(*self.seek_points[row].tolist())

    def row_before(self, frame: int) -> int:
        return max(int(np.searchsorted(self.seek_points[:, 0], frame, side="right")) - 1, 0)


recent_timelines: LRUCache = LRUCache(_MEMORY_BYTES, lambda table: sum(part.nbytes for part in table[:3]) + 2048)
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # or a loader worker could inherit it held
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@cached(recent_timelines, lambda source, build: (source.location, source.stamp), _lock)
def timeline_of(source: Source, build: Callable[[Source], Timeline]) -> Timeline:
    name = hashlib.sha256(os.fsencode(source.location)).hexdigest()[:24]
    path = storage.cache_dir("timelines") / f"{name}.npz"
    version = f"{FORMAT_VERSION}-{source.stamp}"
    with suppress(Exception), np.load(io.BytesIO(path.read_bytes())) as saved:  # missing or damaged: build it again
        if saved["version"] == version:
            rest = json.loads(saved["rest"].item())
            rest["crop"] = Crop(*rest["crop"])
            return Timeline(**{field: saved[field] for field in _ARRAYS}, **rest)
    timeline = build(source)
    source.raise_failure()
    if len(timeline.seconds) >= _SAVED_FROM_FRAMES or source.size >= _SAVED_FROM_BYTES:
        rest = timeline._asdict()
        arrays = {field: rest.pop(field) for field in _ARRAYS}
        with suppress(OSError), storage.open_atomic(path) as file:
            np.savez(file, version=version, rest=json.dumps(rest), **arrays)
    return timeline


def forget_timeline(source: Source) -> None:
    with _lock:
        recent_timelines.pop((source.location, source.stamp), None)
