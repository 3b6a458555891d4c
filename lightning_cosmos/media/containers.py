"""Opening a video with FFmpeg, and reading its seek table from its packets."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import av
import numpy as np
from av import Packet, VideoFrame, VideoStream
from av.codec.context import Flags
from av.container import InputContainer
from av.stream import Discard, Disposition

from lightning_cosmos.media.crops import Crop, matroska_crop, mp4_crop
from lightning_cosmos.media.geometry import Geometry, turn_of
from lightning_cosmos.media.keyframes import DistinctKeyframes
from lightning_cosmos.media.pictures import MAX_PIXELS, TOO_MANY_PIXELS, check_pixels
from lightning_cosmos.media.timeline import Timeline
from lightning_cosmos.storage.reading import Source, UnreadableFile

REENCODE = "copy it again, or re-encode it with `ffmpeg -i IN OUT.mp4`"

# Only containers that hold their own data, and no protocol to fetch more: a playlist named clip.mp4 is refused.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,gif",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
_DECODE_ORDER_FORMATS = ("avi", "asf")  # these store no presentation times
_MISSING = -(1 << 63)
_DEFAULT_FPS = 25.0


@contextmanager
def decoding_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise UnreadableFile(f"the video is damaged ({error.strerror}); {REENCODE}") from error


def open_video(source: Source) -> tuple[InputContainer, VideoStream]:
    source.seek(0)
    try:
        container = av.open(source, "r", options=_OPEN_OPTIONS, metadata_errors="replace")
    except av.FFmpegError as error:
        raise UnreadableFile(f"not a video or image in a supported format, or cut short; {REENCODE}") from error
    if not (tracks := _video_tracks(container)):
        raise UnreadableFile("the file has no video stream; remove it from the folder")
    video = max(tracks, key=_preference)
    if video.codec_context is None:
        raise UnreadableFile("there is no decoder for its codec; export it as H.264")
    for stream in container.streams:
        if stream is not video:
            stream.discard = Discard.all
    # Loader processes supply the parallelism. Decoder threads hide errors and do not survive a fork.
    video.codec_context.thread_count = 1
    video.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    video.codec_context.flags |= Flags.unaligned  # or the decoder leaves out part of a crop at the left
    return container, video


def _video_tracks(container: InputContainer) -> list[VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def _preference(video: VideoStream) -> tuple[bool, bool, bool, int]:
    """The track that is marked as the default, as in players; among equals the largest that moves."""
    is_thumbnails = bool(video.disposition & Disposition.timed_thumbnails)
    area = video.width * video.height if video.codec_context else 0
    return not is_thumbnails, bool(video.disposition & Disposition.default), video.frames != 1, area


def codec_aspect(video: VideoStream) -> float:
    """A pixel's width over its height, in the packet that was decoded last."""
    return float(video.codec_context.sample_aspect_ratio or 1)


def packets(container: InputContainer, video: VideoStream) -> Iterator[Packet]:
    """The packets with data, up to where a file that was cut short ends."""
    # PyAV ends with an IndexError if a stream has appeared midway, as they do in broadcast recordings.
    with suppress(av.InvalidDataError, IndexError):
        for packet in container.demux(video):
            is_cut = packet.is_corrupt and (packet.pos or 0) + packet.size >= (container.size or 0)
            if packet.size and not is_cut:
                yield packet


def build_timeline(source: Source) -> Timeline:
    """Read every packet, but decode only until the first frame appears."""
    with decoding_errors():
        container, video = open_video(source)
        with container:
            stream_aspect = float(video.sample_aspect_ratio or 1)
            pixel_aspect = None if stream_aspect == codec_aspect(video) else stream_aspect
            keyframes = DistinctKeyframes(video)
            table, first, first_row, first_aspect = _read_packets(container, video, keyframes)
            format_name = container.format.name
            ordered = format_name not in _DECODE_ORDER_FORMATS or not video.codec_context.has_b_frames
            tick = float(video.time_base or 1)
            nominal_fps = float(video.guessed_rate or video.average_rate or _DEFAULT_FPS)
            crop = _container_crop(source, container, video).within(first.height, first.width)
            geometry = Geometry(crop, pixel_aspect or first_aspect, turn_of(first))
            height, width = geometry.shown(first)
            check_pixels(height, width)
            is_revised = (
                any(crop)
                or video is not _video_tracks(container)[0]
                or geometry.pixel_aspect != stream_aspect
                or any(_differs(video, packet, first, geometry, pixel_aspect) for packet in keyframes.later())
            )
            is_h26x = video.codec_context.name in ("h264", "hevc")

    pts, dts, position, size, is_key, is_shown = table.T
    keys = np.flatnonzero(is_key)
    starts = keys[keys <= first_row]
    if ordered:  # an edit list may open on a frame that is stored after a keyframe, but shown before it
        starts = starts[pts[starts] <= pts[first_row]]
    start = starts.max(initial=keys[0])
    shown = np.flatnonzero(is_shown)
    shown = shown[shown >= start]
    ordered = ordered and bool((pts[shown] != _MISSING).all()) and len(np.unique(pts[shown])) == len(shown)
    if ordered and format_name.startswith("mpeg"):  # these can be joined end to end, and their clock starts again
        ordered = bool((np.diff(dts[shown][dts[shown] != _MISSING]) >= 0).all())
    keys = np.union1d(keys[(keys > start) & (position[keys] >= 0)], [start])
    if ordered:
        shown = shown[pts[shown] >= pts[first_row]]  # a cut into an open GOP leaves frames that cannot be decoded
        shown = shown[np.argsort(pts[shown])]
        ticks = pts[shown]
        numbers = np.full(len(table), -1, np.int32)
        numbers[shown] = np.arange(len(shown))
        first_frames = np.searchsorted(ticks, pts[keys])
    else:
        ticks = np.sort(pts[shown]) if (dts[shown] == _MISSING).any() else dts[shown]
        numbers = np.empty(0, np.int32)
        first_frames = np.searchsorted(shown, keys)
    if not len(shown):
        raise UnreadableFile(f"the video has no complete frame; {REENCODE}")
    seconds, fps = _frame_times(ticks, tick, nominal_fps)
    timestamps = np.where(pts == _MISSING, dts, pts)
    seek_points = np.stack([first_frames, keys, timestamps[keys], position[keys], size[keys]], axis=1)

    is_revised = is_revised or (is_h26x and _has_unaligned_crop(source, first))
    return Timeline(seconds, numbers, seek_points, fps, height, width, crop, pixel_aspect, is_revised)


def _container_crop(source: Source, container: InputContainer, video: VideoStream) -> Crop:
    if container.format.name.startswith("mov"):
        return mp4_crop(source, video.id)
    if container.format.name.startswith("matroska"):
        return matroska_crop(source, container.streams.video.index(video))
    return Crop()


def _differs(video: VideoStream, keyframe: Packet, first: VideoFrame, geometry: Geometry, aspect: float | None) -> bool:
    """Whether a keyframe is shown in another shape, or turned another way, than the first frame."""
    video.codec_context.flush_buffers()
    with suppress(av.FFmpegError):
        for frame in video.decode(keyframe) + video.decode(None):
            later = Geometry(geometry.crop, aspect or codec_aspect(video), turn_of(frame))
            (height, width), (first_height, first_width) = later.shown(frame), geometry.shown(first)
            return later.turn != geometry.turn or height * first_width != width * first_height
    return False


def _has_unaligned_crop(source: Source, first: VideoFrame) -> bool:
    """Whether the first frame is wider without the decoder's `unaligned` flag."""
    if not any(plane.buffer_ptr % 32 for plane in first.planes):
        return False
    with decoding_errors():
        container, video = open_video(source)
        with container:
            video.codec_context.flags &= ~Flags.unaligned
            return _read_packets(container, video, DistinctKeyframes(video))[1].width != first.width


def _read_packets(
    container: InputContainer, video: VideoStream, keyframes: DistinctKeyframes
) -> tuple[np.ndarray, VideoFrame, int, float]:
    """One row a packet, then the first frame with its row and its pixel aspect."""
    aspects = {}
    rows = array("q")
    decoded: list[VideoFrame] = []
    seen_key = False
    is_vp8 = video.codec_context.name in ("vp8", "libvpx")
    for ordinal, packet in enumerate(packets(container, video)):
        is_hidden = packet.is_discard or (is_vp8 and not memoryview(packet)[0] & 0x10)  # VP8's show_frame bit
        rows.extend(_MISSING if value is None else value for value in (packet.pts, packet.dts, packet.pos))
        rows.extend((packet.size, packet.is_keyframe, not is_hidden))
        seen_key = seen_key or packet.is_keyframe
        if packet.is_keyframe:
            keyframes.add(packet)
        if seen_key and not decoded:
            packet.pts = ordinal  # the decoder passes it on to the frame
            with suppress(av.FFmpegError):  # a cut stream may become decodable only at a later keyframe
                decoded = video.decode(packet)
            aspects[ordinal] = codec_aspect(video)
    if seen_key and not decoded:
        with suppress(av.FFmpegError):
            decoded = video.decode(None)
    if not decoded and not video.width:  # FFmpeg forgets a size that is over max_pixels
        raise UnreadableFile(f"its frame size is missing or {TOO_MANY_PIXELS}, or export it again")
    if not decoded or decoded[0].pts is None:
        raise UnreadableFile(f"no frame can be decoded; {REENCODE}")
    return np.array(rows, np.int64).reshape(-1, 6), decoded[0], decoded[0].pts, aspects[decoded[0].pts]


def _frame_times(ticks: np.ndarray, tick: float, nominal_fps: float) -> tuple[np.ndarray, float]:
    steps = len(ticks) - 1
    if (ticks == _MISSING).any() or ticks[-1] == ticks[0] or (np.diff(ticks) < 0).any():
        return np.arange(len(ticks)) / nominal_fps, nominal_fps
    seconds = (ticks - ticks[0]) * tick
    # Matroska rounds times to milliseconds, which would turn 29.97 into 29.963.
    is_nominal = abs(seconds[-1] - steps / nominal_fps) <= 0.001
    return seconds, nominal_fps if is_nominal else float(steps / seconds[-1])
