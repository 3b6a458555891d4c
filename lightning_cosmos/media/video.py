"""Decoding chosen frames of a video, starting from the keyframe before them."""

import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np
from av import Packet, VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter

from lightning_cosmos.media.containers import REENCODE, codec_aspect, decoding_errors, open_video, packets
from lightning_cosmos.media.geometry import Geometry, turn_of
from lightning_cosmos.media.hdr import HLG, PQ, tone_map
from lightning_cosmos.media.pictures import Size, check_pixels, cover, fit, over_white
from lightning_cosmos.media.timeline import SeekPoint, Timeline
from lightning_cosmos.storage.reading import Source, UnreadableFile

# Opening an mp4 parses an index as long as the video, so the last few long ones stay open.
_KEPT_OPEN_FROM_FRAMES = 1000
_KEPT_OPEN = 4
_SEEK_COST_IN_FRAMES = 16
_MP4_SEEK_COST_IN_PIXELS = 1 << 18  # its index is exact, so seeking beats decoding even one large frame
_LONGEST_RECOVERY_IN_FRAMES = 600


class _Picture(NamedTuple):
    frame: VideoFrame
    geometry: Geometry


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
            for slot, picture in enumerate(decoder.frames(indices)):
                clip[slot] = clip[slot - 1] if picture is None else decoder.to_rgb(picture, size)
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


def _advance(decoded: Iterator[tuple[int, _Picture]], wanted: int) -> _Picture | None:
    for number, picture in decoded:
        if number >= wanted:
            return picture if number == wanted and not picture.frame.is_corrupt else None
    return None


class _Decoder:
    def __init__(self, source: Source, timeline: Timeline) -> None:
        self._source, self._timeline = source, timeline
        self._container, self._video = open_video(source)
        self._is_fresh = True
        self._seek_cost = _SEEK_COST_IN_FRAMES
        if self._container.format.name.startswith("mov") and len(timeline.numbers):
            self._seek_cost = min(self._seek_cost, 1 + _MP4_SEEK_COST_IN_PIXELS // (timeline.height * timeline.width))
        self._scaler, self._crop_scaler = VideoReformatter(), VideoReformatter()  # each is set up for one job

    def close(self) -> None:
        self._container.close()
        self._source.__exit__()

    def frames(self, indices: Sequence[int]) -> Iterator[_Picture | None]:
        """The frame for each index, or None where it repeats the one before."""
        timeline = self._timeline
        decoded: Iterator[tuple[int, _Picture]] = iter(())
        previous = -1
        for wanted in indices:
            if wanted == previous:
                yield None
                continue
            row = timeline.row_before(wanted)
            is_near = timeline.seek_points[row, 0] <= previous + self._seek_cost
            frame = _advance(decoded, wanted) if is_near else None
            # Some marked keyframes give pictures only later (intra refresh), so fall back on earlier ones.
            rows = {row, max(row - 1, 0), timeline.row_before(wanted - _LONGEST_RECOVERY_IN_FRAMES)}
            while frame is None and rows:
                rows.remove(row := max(rows))
                decoded = self._decode_from(row)
                frame = _advance(decoded, wanted)
            if frame is None and (row := timeline.row_before(wanted)) + 1 < len(timeline.seek_points):
                # The MPEG-2 decoder drops the last frame before a change of size, unless its input ends there.
                decoded = self._decode_from(row, timeline.seek_point(row + 1).ordinal)
                frame = _advance(decoded, wanted)
            if frame is None:
                raise UnreadableFile(f"frame {wanted} is damaged; {REENCODE}")
            previous = wanted
            yield frame

    def _decode_from(self, row: int, end: int | None = None) -> Iterator[tuple[int, _Picture]]:
        numbers = self._timeline.numbers
        if len(numbers):
            for ordinal, frame in self._decode_packets(row, end):
                if ordinal < len(numbers):
                    yield int(numbers[ordinal]), frame
        else:
            # Count the frames. Starting a keyframe early keeps an open GOP's leading frames in the count.
            point = self._timeline.seek_point(row)
            decoded = self._decode_packets(max(row - 1, 0), end)
            frames = (frame for ordinal, frame in decoded if ordinal >= point.ordinal)
            yield from enumerate(frames, point.first_frame)

    def _decode_packets(self, row: int, end: int | None) -> Iterator[tuple[int, _Picture]]:
        """Frames in display order, each with its packet's ordinal, from the packets before `end`."""
        timeline, aspects, turn = self._timeline, {}, None
        start = timeline.seek_point(row).ordinal
        following = itertools.islice(self._packets_from(row), None if end is None else end - start)
        for ordinal, packet in enumerate(itertools.chain(following, [None]), start):  # None drains the decoder
            if packet is not None:
                packet.pts = ordinal  # the decoder passes it on to the frame
            frames = self._video.decode(packet)
            aspects[ordinal] = timeline.pixel_aspect or codec_aspect(self._video)
            for frame in frames:
                if turn is None or frame.key_frame:  # a codec's own rotation flag comes only with keyframes
                    turn = turn_of(frame)
                if frame.pts in aspects:
                    crop = timeline.crop.within(frame.height, frame.width)
                    yield frame.pts, _Picture(frame, Geometry(crop, aspects[frame.pts], turn))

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

    def to_rgb(self, picture: _Picture, size: Size) -> np.ndarray:
        shown = picture.geometry.shown(picture.frame)
        scaled, top, left = cover(shown, size)
        if scaled[0] * scaled[1] > 16 * size[0] * size[1]:  # nearly all of it would be cropped away
            check_pixels(*shown)
            return fit(self._upright(picture, shown), size)
        return self._upright(picture, scaled)[top : top + size[0], left : left + size[1]]

    def _upright(self, picture: _Picture, size: Size) -> np.ndarray:
        frame, (crop, _, turn) = picture
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        is_hdr = frame.color_trc in (PQ, HLG)
        layout = "rgb48le" if is_hdr else "rgba" if has_alpha else "rgb24"
        visible = frame
        if any(crop):  # before scaling, which would blend in what is hidden
            whole = _convert(self._scaler, frame, (frame.height, frame.width), layout)
            kept = whole[crop.top : frame.height - crop.bottom, crop.left : frame.width - crop.right]
            visible = VideoFrame.from_ndarray(np.ascontiguousarray(kept), layout)
        scaler = self._crop_scaler if any(crop) else self._scaler
        pixels = _convert(scaler, visible, size[::-1] if turn.transpose else size, layout)
        if is_hdr:
            pixels = tone_map(pixels, frame.color_trc, frame.color_primaries)
        elif has_alpha:
            pixels = over_white(pixels)
        return turn.apply(pixels)


def _convert(scaler: VideoReformatter, frame: VideoFrame, size: Size, layout: str) -> np.ndarray:
    exact = Interpolation.ACCURATE_RND | Interpolation.BITEXACT | Interpolation.FULL_CHR_H_INT
    converted = scaler.reformat(frame, size[1], size[0], layout, interpolation=Interpolation.BICUBIC | exact, threads=1)
    return converted.to_ndarray()
