"""Finding the keyframes at which a clip's size may change, without decoding them all."""

import re
from contextlib import suppress

import av
from av import Packet, VideoStream
from av.bitstream import BitStreamFilterContext

_HEADER_FILTERS = {
    "h264": "h264_mp4toannexb,extract_extradata",
    "hevc": "hevc_mp4toannexb,extract_extradata",
    **dict.fromkeys(("av1", "mpeg1video", "mpeg2video", "mpeg4"), "extract_extradata"),
}
_SIZE_FIELDS = {"vp8": rb"\x9d\x01\x2a.{4}", "vp9": rb".{10}", "prores": rb"icpf.{12}", "mjpeg": rb"\xff\xc0\0.{6}"}
_MOST_KEPT = 64


class DistinctKeyframes:
    """Keeps one keyframe for each new header. Of a codec whose headers we cannot see, it keeps the last."""

    def __init__(self, video: VideoStream) -> None:
        self._codec = video.codec_context.codec.canonical_name
        self._by_header: dict[bytes, Packet] = {}
        self._first_header: bytes | None = None
        self._filter = None
        if self._codec in _HEADER_FILTERS:
            with suppress(av.FFmpegError):  # damaged headers are for the decoder to judge
                self._filter = BitStreamFilterContext(_HEADER_FILTERS[self._codec], video)

    def add(self, packet: Packet) -> None:
        header = self._header(packet)
        if self._first_header is None:
            self._first_header = header
        elif (not header or header != self._first_header) and len(self._by_header) < _MOST_KEPT:
            self._by_header[header] = packet

    def later(self) -> list[Packet]:
        return list(self._by_header.values())

    def _header(self, packet: Packet) -> bytes:
        if self._codec in _SIZE_FIELDS:
            fields = re.search(_SIZE_FIELDS[self._codec], memoryview(packet), re.DOTALL)
            return fields[0] if fields else b""
        if self._filter is None:
            return b""
        copy = Packet(packet.size)  # the filter empties its input
        copy.update(bytes(packet))
        if packet.has_sidedata("new_extradata"):
            copy.set_sidedata(packet.get_sidedata("new_extradata"))
        with suppress(av.FFmpegError):
            return b"".join(bytes(part.get_sidedata("new_extradata")) for part in self._filter.filter(copy))
        return b""
