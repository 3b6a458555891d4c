"""JPEG and PNG files that Pillow misjudges: whole pictures that it refuses, and broken ones that it fills in."""

import itertools
import re
import zlib
from collections.abc import Callable

from PIL.PngImagePlugin import MAX_TEXT_CHUNK, MAX_TEXT_MEMORY

from lightning_cosmos.storage.reading import UnreadableFile

Decode = Callable[[bytes], bytes]  # a file's content to its pixels

_JPEG_END = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # not the restart markers, which stand among the pixel data
_JPEG_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN_HEADER = 0xDA
_NOISE = bytes(range(0xFE, 0, -7))
_JPEG_FILLER = _NOISE + b"".join(bytes([0xFF, restart]) + _NOISE for restart in range(0xD0, 0xD8))
_CUT_SHORT = "the image is damaged (cut short, so that part of the picture is missing); copy it again"

_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")


def closed_jpeg(data: bytes, decode: Decode) -> bytes:
    """With its end marker, if only that is missing."""
    end, has_every_scan = _survey_jpeg(data)
    if end is not None:
        return data
    if not has_every_scan:
        raise UnreadableFile(_CUT_SHORT)
    if data.endswith(bytes(8)):  # the room that a download had reserved. A zero after 0xFF belongs to that byte.
        data = data[: len(body := data.rstrip(b"\0")) + body.endswith(b"\xff")]
    data = data.rstrip(b"\xff") + _JPEG_END
    check_jpeg_pixels(data, decode)
    return data


def check_jpeg_pixels(data: bytes, decode: Decode) -> None:
    """The decoder makes up what is missing. It has done so if more data before the end changes the picture."""
    end, _ = _survey_jpeg(data)
    if end is None or decode(data) != decode(data[:end] + _JPEG_FILLER + _JPEG_END):
        raise UnreadableFile(_CUT_SHORT)


def _survey_jpeg(data: bytes) -> tuple[int | None, bool]:
    """Where the end marker is, and whether scans have begun for the last bit of every coefficient."""
    position, components = 2, 0
    finished: set[tuple[int, int]] = set()
    while (marker := _JPEG_MARKER.search(data, position)) and marker[0] != _JPEG_END:
        start = marker.end()
        position = start + int.from_bytes(data[start : start + 2])
        fields = data[start + 2 : position]
        if position > len(data) or len(fields) < 6:
            continue
        if marker[0][1] in _JPEG_FRAME_HEADERS:
            components = fields[5]
        elif marker[0][1] == _JPEG_SCAN_HEADER and not fields[-1] & 0xF:
            finished.update(itertools.product(fields[1:-3:2], range(fields[-3], fields[-2] + 1)))
    return marker.start() if marker else None, len(finished) >= 64 * components > 0


def plain_png(data: bytes) -> bytes:
    """Without the notes that are damaged or too long for Pillow. Checks the pixel data, whose checksums it skips."""
    view, position, text_bytes = memoryview(data), 8, 0
    kept = [view[:position]]
    while (end := position + 12 + int.from_bytes(view[position : position + 4])) <= len(data):
        name, content = bytes(view[position + 4 : position + 8]), view[position + 8 : end - 4]
        if name == b"IEND":
            break
        is_sound = zlib.crc32(view[position + 4 : end - 4]) == int.from_bytes(view[end - 4 : end])
        if name in _PNG_PICTURE_CHUNKS and not is_sound:
            raise UnreadableFile(f"the image is damaged (its {name.decode()} checksum is wrong); copy it again")
        if name in _PNG_TEXT_CHUNKS and text_bytes < MAX_TEXT_MEMORY:
            text_bytes += (length := _text_length(name, bytes(content)))
            is_sound = is_sound and (length < MAX_TEXT_CHUNK or length == len(content))
        if is_sound and (name not in _PNG_TEXT_CHUNKS or text_bytes < MAX_TEXT_MEMORY):
            kept.append(view[position:end])
        position = end
    return b"".join([*kept, view[position:]])


def _text_length(name: bytes, content: bytes) -> int:
    """Unpacked, but only as far as Pillow's limit."""
    fields = content.partition(b"\0")[2]
    if name == b"tEXt" or (name == b"iTXt" and fields.startswith(b"\0")):
        return len(content)
    packed = fields[2:].split(b"\0", 2)[-1] if name == b"iTXt" else fields[1:]
    try:
        return len(zlib.decompressobj().decompress(packed, MAX_TEXT_CHUNK))
    except zlib.error:
        return MAX_TEXT_CHUNK
