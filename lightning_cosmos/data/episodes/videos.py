"""Which frames of a video belong to an episode's steps."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lightning_cosmos.data.episodes.parts import COPY_AGAIN, Camera, Part, opened, require_listed
from lightning_cosmos.media.frames import passing_timeline
from lightning_cosmos.media.timeline import Timeline
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile

_KEPT = 8  # episodes come in order, and share a file for each camera
_LONGER = "a video has more frames than its episode has steps"
_BY_TIME = f"{_LONGER}, so frames are matched by their times"
_GUESSED = (
    f"{_LONGER}, and nothing tells which are spare, so the last are left out. If the first rows were dropped instead, "
    "the pictures lag behind the actions: cut the video likewise, or give each row's frame in frame_index"
)


class Span(NamedTuple):
    """An episode's part of a video, in seconds."""

    start: float = 0.0
    end: float = np.inf


class Clock(NamedTuple):
    """What an episode's rows say of when they were recorded."""

    fps: float
    timestamps: np.ndarray | None
    frame_index: np.ndarray | None

    def moments(self, steps: int, frames: int, video_fps: float) -> tuple[np.ndarray, str]:
        """Each step's seconds into a span that has more frames than steps, and a note on how sure they are."""
        rows = np.arange(steps)
        times = rows / self.fps if self.timestamps is None else self.timestamps.astype(np.float64)
        numbers = rows if self.frame_index is None else self.frame_index.astype(np.float64)
        if (numbers != rows).any() and (np.diff(numbers) > 0).all():  # it outlasts rebased timestamps
            # Rows that were thinned out to a lower fps still count the video's frames.
            is_thinned = steps > 1 and np.ptp(numbers - times * video_fps) < 0.5
            moments = numbers / (video_fps if is_thinned else self.fps)
            if moments[-1] * video_fps < frames - 0.5:  # or else it counts something other than this video
                return moments, f"{_LONGER}, so frames are matched by frame_index"
        late = times * self.fps - rows
        if not (abs(late[0]) < 1.5 and np.ptp(late) < 0.5):  # GR00T's timestamps are merely one frame late
            return times, _BY_TIME
        has_spare = frames - steps * video_fps / self.fps > 0.5
        return rows / self.fps, _GUESSED if has_spare else _BY_TIME


class Videos:
    """The videos of a dataset that is being indexed."""

    def __init__(self, root: str, files: dict[str, str]) -> None:
        self._root, self._files = root, files
        self._probe = lru_cache(_KEPT)(self._read)

    def camera(self, path: str, span: Span, steps: int, clock: Clock | None, notes: list[str]) -> Camera:
        """A span with a frame for each step needs no clock. In any other, a step has the frame at its moment."""
        require_listed(path, self._files)
        if isinstance(probed := self._probe(path), str):
            raise UnreadableFile(probed)
        timeline, stamp, digest = probed
        seconds, half = timeline.seconds, 0.5 / timeline.fps
        first, end = np.searchsorted(seconds, [span.start - half, span.end - half]).tolist()
        stride, counts = 1, f"{path} has {end - first} frames for the episode's {steps} steps"
        if end - first < steps or (end - first > steps and clock is None):
            raise UnreadableFile(f"{counts}; {COPY_AGAIN}, or encode it with one frame a step")
        if end - first > steps and clock is not None:
            moments, note = clock.moments(steps, end - first, timeline.fps)
            frames = np.searchsorted(seconds, span.start + moments - half)
            is_inside = first <= frames[0] and frames[-1] < end
            first, stride = int(frames[0]), int(frames[min(1, steps - 1)] - frames[0]) or 1
            is_even = is_inside and stride > 0 and np.array_equal(frames, first + stride * np.arange(steps))
            if not is_even or np.abs(seconds[frames] - span.start - moments).max() > half:
                raise UnreadableFile(f"{counts}, and their times do not match; encode it with one frame a step")
            notes.append(note)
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
