"""Decoding chosen frames of a video, starting from the keyframe before them."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import av
import numpy as np
from av import Packet, VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter

from lightning_cosmos.media.containers import REENCODE, decoding_errors, open_video, packets
from lightning_cosmos.media.hdr import HLG, PQ, tone_map
from lightning_cosmos.media.pictures import Size, cover, fit, over_white
from lightning_cosmos.media.timeline import SeekPoint, Timeline
from lightning_cosmos.storage.reading import Source, UnreadableFile

# Opening an mp4 parses an index as long as the video, so the last few long ones stay open.
_KEPT_OPEN_FROM_FRAMES = 1000
_KEPT_OPEN = 4
_SEEK_COST_IN_FRAMES = 16
_LONGEST_RECOVERY_IN_FRAMES = 600


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.decoders: dict[tuple[str, str], _Decoder] = {}


_state = _ThreadState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _state.decoders.clear())  # the parent shares their file offsets


def read_video(source: Source, timeline: Timeline, indices: Sequence[int], size: Size | None) -> np.ndarray:
    size = size or (timeline.height, timeline.width)
    clip = np.empty((len(indices), *size, 3), np.uint8)
    key = (source.location, source.stamp)
    keep_open = source.is_local and len(timeline.seconds) >= _KEPT_OPEN_FROM_FRAMES
    with decoding_errors():
        decoder = _state.decoders.pop(key, None) or _Decoder(Source(source.location) if keep_open else source, timeline)
        try:
            for slot, frame in enumerate(decoder.frames(indices)):
                clip[slot] = clip[slot - 1] if frame is None else decoder.to_rgb(frame, size)
        except BaseException:
            decoder.close()
            raise
    if not keep_open:
        decoder.close()
        return clip
    _state.decoders[key] = decoder
    if len(_state.decoders) > _KEPT_OPEN:
        _state.decoders.pop(next(iter(_state.decoders))).close()
    return clip


def _advance(decoded: Iterator[tuple[int, VideoFrame]], wanted: int) -> VideoFrame | None:
    for number, frame in decoded:
        if number >= wanted:
            return frame if number == wanted and not frame.is_corrupt else None
    return None


class _Decoder:
    def __init__(self, source: Source, timeline: Timeline) -> None:
        self._source, self._timeline = source, timeline
        self._container, self._video = open_video(source)
        self._is_fresh = True
        self._scaler = VideoReformatter()

    def close(self) -> None:
        self._container.close()
        self._source.__exit__()

    def frames(self, indices: Sequence[int]) -> Iterator[VideoFrame | None]:
        """The frame for each index, or None where it repeats the one before."""
        timeline = self._timeline
        decoded: Iterator[tuple[int, VideoFrame]] = iter(())
        previous = -1
        for wanted in indices:
            if wanted == previous:
                yield None
                continue
            row = timeline.row_before(wanted)
            is_near = timeline.seek_points[row, 0] <= previous + _SEEK_COST_IN_FRAMES
            frame = _advance(decoded, wanted) if is_near else None
            # Some marked keyframes give pictures only later (intra refresh), so fall back on earlier ones.
            rows = {row, max(row - 1, 0), timeline.row_before(wanted - _LONGEST_RECOVERY_IN_FRAMES)}
            while frame is None and rows:
                rows.remove(row := max(rows))
                decoded = self._decode_from(row)
                frame = _advance(decoded, wanted)
            if frame is None:
                raise UnreadableFile(f"frame {wanted} is damaged; {REENCODE}")
            previous = wanted
            yield frame

    def _decode_from(self, row: int) -> Iterator[tuple[int, VideoFrame]]:
        numbers = self._timeline.numbers
        if len(numbers):
            for ordinal, frame in self._decode_packets(row):
                if ordinal < len(numbers):
                    yield int(numbers[ordinal]), frame
        else:
            # Count the frames. Starting a keyframe early keeps an open GOP's leading frames in the count.
            point = self._timeline.seek_point(row)
            frames = (frame for ordinal, frame in self._decode_packets(max(row - 1, 0)) if ordinal >= point.ordinal)
            yield from enumerate(frames, point.first_frame)

    def _decode_packets(self, row: int) -> Iterator[tuple[int, VideoFrame]]:
        """Frames in display order, each with its packet's ordinal."""
        for ordinal, packet in enumerate(self._packets_from(row), self._timeline.seek_point(row).ordinal):
            packet.pts = ordinal  # the decoder passes it on to the frame
            yield from ((frame.pts, frame) for frame in self._video.decode(packet) if frame.pts is not None)
        yield from ((frame.pts, frame) for frame in self._video.decode(None) if frame.pts is not None)

    def _packets_from(self, row: int) -> Iterator[Packet]:
        """Containers seek inexactly, so look for the keyframe's own packet, and aim earlier until it turns up."""
        point = self._timeline.seek_point(row)
        was_fresh, self._is_fresh = self._is_fresh, False
        if row > 0 or not was_fresh:
            for earlier in sorted({max(row - step, 0) for step in (0, 1, 2, 8)}, reverse=True):
                with suppress(av.FFmpegError):
                    self._container.seek(self._timeline.seek_point(earlier).timestamp, stream=self._video)
                    following = packets(self._container, self._video)
                    for packet in following:
                        if self._is_at(packet, point):
                            return itertools.chain([packet], following)
                        if (packet.pos or 0) > point.position:
                            break
            self._container.close()
            self._container, self._video = open_video(self._source)
        return itertools.islice(packets(self._container, self._video), point.ordinal, None)

    def _is_at(self, packet: Packet, point: SeekPoint) -> bool:
        if (packet.pos, packet.size) != (point.position, point.size):
            return False
        # An edit list can play the same bytes twice.
        return packet.pts == point.timestamp or not self._container.format.name.startswith("mov")

    def to_rgb(self, frame: VideoFrame, size: Size) -> np.ndarray:
        timeline = self._timeline
        shown = (timeline.height, timeline.width)
        scaled, top, left = cover(shown, size)
        if scaled[0] * scaled[1] > 16 * size[0] * size[1]:  # nearly all of it would be cropped away
            return fit(self._upright(frame, shown), size)
        return self._upright(frame, scaled)[top : top + size[0], left : left + size[1]]

    def _upright(self, frame: VideoFrame, size: Size) -> np.ndarray:
        timeline = self._timeline
        height, width = size[::-1] if timeline.transpose else size
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        is_hdr = frame.color_trc in (PQ, HLG)
        exact = Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
        pixels = self._scaler.reformat(
            frame,
            width,
            height,
            "rgb48le" if is_hdr else "rgba" if has_alpha else "rgb24",
            interpolation=Interpolation.BICUBIC | exact,
            threads=1,
        ).to_ndarray()
        if is_hdr:
            pixels = tone_map(pixels, frame.color_trc, frame.color_primaries)
        elif has_alpha:
            pixels = over_white(pixels)
        if timeline.transpose:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if timeline.flip_rows else 1, :: -1 if timeline.flip_columns else 1]
