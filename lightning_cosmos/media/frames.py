"""Clips and images as upright RGB frames, from a local path or any fsspec URL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from lightning_cosmos.errors import require
from lightning_cosmos.media import animations
from lightning_cosmos.media.pictures import Size, image_size, read_image
from lightning_cosmos.media.signatures import family_of
from lightning_cosmos.media.timeline import Timeline, forget_timeline, timeline_of
from lightning_cosmos.storage import Location
from lightning_cosmos.storage.reading import Source, UnreadableFile

Kind = Literal["image", "video"]

# Stored times and typed rates (23.976) are rounded, so a moment this close to a frame counts as that frame.
_SLACK_IN_FRAMES = 0.25


@dataclass(frozen=True)
class MediaInfo:
    kind: Kind
    frames: int
    width: int  # as displayed
    height: int
    fps: float  # the average; 0.0 for images


def probe(location: Location) -> MediaInfo:
    """What a file holds. A video's frames are counted from its packets, whatever its header says."""
    with Source(location) as source:
        return probe_source(source)


def probe_source(source: Source) -> MediaInfo:
    timeline = _timeline(source)
    if timeline is None:
        height, width = image_size(source)
        return MediaInfo("image", 1, width, height, 0.0)
    return MediaInfo("video", len(timeline.seconds), timeline.width, timeline.height, timeline.fps)


def content_digest(source: Source) -> str:
    """Names a file's frames in a cache: the same for any copy, but not for a file that we once read differently."""
    timeline = _timeline(source)
    return source.digest() + ("r2" if timeline is not None and timeline.is_revised else "")


def read_frames(location: Location, indices: Sequence[int], size: Size | None = None) -> np.ndarray:
    """The frames with these non-decreasing numbers, as uint8 RGB (T,H,W,3).

    `size` is (height, width): the picture is resized to cover it, then cropped around its centre.
    """
    in_order = len(indices) and indices[0] >= 0 and all(a <= b for a, b in pairwise(indices))
    require(in_order, "indices must be one or more frame numbers, from 0 up, in non-decreasing order")
    if size is not None:
        require(len(size) == 2 and min(size) > 0, f"size must be a positive (height, width), not {size}")
        size = (size[0], size[1])
    with Source(location) as source:
        return read_source_frames(source, indices, size)


def read_source_frames(source: Source, indices: Sequence[int], size: Size | None = None) -> np.ndarray:
    timeline = _timeline(source)
    frames = 1 if timeline is None else len(timeline.seconds)
    if indices[-1] >= frames:
        raise UnreadableFile(f"has {frames} frames, so no frame {indices[-1]}; if it has changed, start again")
    if timeline is None:
        return read_image(source, size)[None].repeat(len(indices), axis=0)
    if family_of(source) == "animation":
        return animations.read_animation(source, indices, size)
    from lightning_cosmos.media.video import read_video  # PyAV loads with the first clip

    return read_video(source, timeline, indices, size)


def passing_timeline(source: Source) -> Timeline | None:
    """For a pass over many files: the timeline does not stay in memory. None for a still image."""
    timeline = _timeline(source)
    forget_timeline(source)
    return timeline


def resampled_length(media: Any, fps: float | None) -> int:
    """How many frames a `MediaInfo` or index entry has at `fps`; None keeps its own rate."""
    if fps is None or not media.fps:
        return media.frames
    return max(math.ceil(media.frames / media.fps * fps - _SLACK_IN_FRAMES), 1)


def source_indices(location: Location, start: int, count: int, fps: float | None) -> list[int]:
    """The stored frames that are on screen at `count` ticks of an `fps` clock, from tick `start`."""
    if fps is None:
        return list(range(start, start + count))
    with Source(location) as source:
        timeline = _timeline(source)
    if timeline is None:
        return [0] * count
    moments = np.arange(start, start + count) / fps + _SLACK_IN_FRAMES / max(fps, timeline.fps)
    return (np.searchsorted(timeline.seconds, moments, side="right") - 1).tolist()


def _timeline(source: Source) -> Timeline | None:
    """None for a still image."""
    family = family_of(source)
    if family == "still":
        return None
    if family == "animation":
        timeline = timeline_of(source, animations.build_timeline)
    else:
        from lightning_cosmos.media import containers  # PyAV loads with the first clip

        timeline = timeline_of(source, containers.build_timeline)
    return None if family != "video" and len(timeline.seconds) == 1 else timeline
