"""The crop that an mp4, mov or Matroska file asks players for. FFmpeg reads it too, but PyAV does not pass it on."""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from lightning_cosmos.storage.reading import Source

Span = tuple[int, int]  # where an element's content starts and ends in the file
Children = Callable[[Source, Span], Iterator[tuple[bytes, Span]]]

_SAMPLE_ENTRY_BYTES = 78  # a video sample entry's fixed fields, before its boxes
_SEGMENT, _TRACKS, _TRACK, _VIDEO, _CLUSTER = map(bytes.fromhex, ("18538067", "1654AE6B", "AE", "E0", "1F43B675"))
_PIXEL_CROPS = tuple(map(bytes.fromhex, ("54BB", "54AA", "54CC", "54DD")))  # in the order of Crop


class Crop(NamedTuple):
    """Stored pixels to hide at each edge, before any rotation."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0

    def within(self, height: int, width: int) -> "Crop":
        """Players ignore a crop that does not fit the picture."""
        fits = min(self) >= 0 and self.top + self.bottom < height and self.left + self.right < width
        return self if fits else Crop()


def mp4_crop(source: Source, track_id: int) -> Crop:
    """From the track's clean aperture, which is a size and its centre's offset."""
    with suppress(struct.error, ZeroDivisionError):
        for track in _find(source, _boxes, (0, source.size), b"moov", b"trak"):
            if track_id not in (_track_id(source, header) for header in _find(source, _boxes, track, b"tkhd")):
                continue
            for start, end in _find(source, _boxes, track, b"mdia", b"minf", b"stbl", b"stsd"):
                for _, (entry, entry_end) in _boxes(source, (start + 8, end)):
                    width, height = _unpack(source, entry + 24, ">HH")
                    for clap, _ in _find(source, _boxes, (entry + _SAMPLE_ENTRY_BYTES, entry_end), b"clap"):
                        terms = _unpack(source, clap, ">8i")
                        kept_width, kept_height, right, down = map(Fraction, terms[::2], terms[1::2])
                        return Crop(*_margins(height, kept_height, down), *_margins(width, kept_width, right))
    return Crop()


def matroska_crop(source: Source, video_number: int) -> Crop:
    """`video_number` counts the file's video tracks from 0."""
    with suppress(struct.error):
        for number, video in enumerate(_find(source, _elements, (0, source.size), _SEGMENT, _TRACKS, _TRACK, _VIDEO)):
            if number == video_number:
                fields = {name: span for name, span in _elements(source, video) if span[1] - span[0] <= 8}
                spans = (fields.get(name, (0, 0)) for name in _PIXEL_CROPS)
                return Crop(*(int.from_bytes(_unpack(source, start, f"{end - start}s")[0]) for start, end in spans))
    return Crop()


def _margins(stored: int, kept: Fraction, offset: Fraction) -> tuple[int, int]:
    before = (stored - kept) / 2 + offset
    return int(before), stored - int(before + kept)


def _track_id(source: Source, header: Span) -> int:
    (version,) = _unpack(source, header[0], "B")
    return _unpack(source, header[0] + (20 if version else 12), ">I")[0]


def _unpack(source: Source, position: int, layout: str) -> tuple:
    source.seek(position)
    return struct.unpack(layout, source.read(struct.calcsize(layout)))


def _find(source: Source, children: Children, span: Span, *path: bytes) -> Iterator[Span]:
    for name, child in children(source, span):
        if name == path[0]:
            yield from _find(source, children, child, *path[1:]) if path[1:] else [child]


def _boxes(source: Source, span: Span) -> Iterator[tuple[bytes, Span]]:
    position, end = span
    while position + 8 <= end:
        size, name = _unpack(source, position, ">I4s")
        header = 16 if size == 1 else 8
        size = _unpack(source, position + 8, ">Q")[0] if size == 1 else size or end - position
        if size < header:
            return
        yield name, (position + header, min(position + size, end))
        if name == b"moov":  # thousands of fragments may follow
            return
        position += size


def _elements(source: Source, span: Span) -> Iterator[tuple[bytes, Span]]:
    position, end = span
    while position < end:
        name = _variable_bytes(source, position)
        if name == _CLUSTER:  # the frames begin
            return
        coded = _variable_bytes(source, position + len(name))
        start = position + len(name) + len(coded)
        size = int.from_bytes(coded) & (unknown := (1 << 7 * len(coded)) - 1)
        position = end if size == unknown else min(start + size, end)
        yield name, (start, max(start, position))


def _variable_bytes(source: Source, position: int) -> bytes:
    """An EBML name or size, whose leading zero bits tell its length."""
    (first,) = _unpack(source, position, "B")
    return _unpack(source, position, f"{9 - first.bit_length()}s")[0]
