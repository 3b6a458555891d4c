"""Which frames of a video belong to an episode's steps."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lightning_cosmos.data.episodes.parts import COPY_AGAIN, Camera, Part, opened, require_listed
from lightning_cosmos.media.frames import passing_timeline
from lightning_cosmos.media.timeline import Timeline
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile

_KEPT = 8  # episodes come in order, and share a file for each camera


class Span(NamedTuple):
    """An episode's part of a video, in seconds."""

    start: float = 0.0
    end: float = np.inf


class Videos:
    """The videos of a dataset that is being indexed."""

    def __init__(self, root: str, files: dict[str, str]) -> None:
        self._root, self._files = root, files
        self._probe = lru_cache(_KEPT)(self._read)

    def camera(self, path: str, span: Span, steps: int, moments: np.ndarray | None, notes: list[str]) -> Camera:
        """A span with a frame for each step needs no clock. In any other, a step has the frame at its moment."""
        require_listed(path, self._files)
        if isinstance(probed := self._probe(path), str):
            raise UnreadableFile(probed)
        timeline, stamp, digest = probed
        seconds, half = timeline.seconds, 0.5 / timeline.fps
        first, end = np.searchsorted(seconds, [span.start - half, span.end - half]).tolist()
        stride, counts = 1, f"{path} has {end - first} frames for the episode's {steps} steps"
        if end - first < steps or (end - first > steps and moments is None):
            raise UnreadableFile(f"{counts}; {COPY_AGAIN}, or encode it with one frame a step")
        if end - first > steps and moments is not None:
            frames = np.searchsorted(seconds, span.start + moments - half)
            first, stride = int(frames[0]), int(frames[min(1, steps - 1)] - frames[0]) or 1
            is_even = stride > 0 and np.array_equal(frames, first + stride * np.arange(steps)) and frames[-1] < end
            if not is_even or np.abs(seconds[frames] - span.start - moments).max() > half:
                raise UnreadableFile(f"{counts}, and their times do not match; encode it with one frame a step")
            notes.append("a video has more frames than its episode has steps, so frames are matched by their times")
        part = Part("video", path, stamp, (), first, stride)
        return Camera(part, (timeline.height, timeline.width), f"{digest}-{first}-{stride}")

    def _read(self, path: str) -> tuple[Timeline, str, str] | str:
        """A flaw is returned, so that it is remembered for the file's other episodes."""
        try:
            with opened(self._root, path) as source:
                if (timeline := passing_timeline(source)) is None:
                    raise UnreadableFile(f"a still picture, not a video; {COPY_AGAIN}")
                return timeline, source.stamp, source.digest()
        except UnavailableFile:
            raise
        except UnreadableFile as error:
            return str(error)
