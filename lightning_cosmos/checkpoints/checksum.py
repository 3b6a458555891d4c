"""The CRC-32 of a file. One thread would keep a resumed run waiting, so several share a large local file."""

import os
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

from lightning_cosmos import storage
from lightning_cosmos.storage.background import Background, Progress

_THREADS = 8
_SMALLEST_SHARE = 64 << 20
_BLOCK = 1 << 20  # stays in a core's cache from being read to being summed
_POLYNOMIAL = 0xEDB88320  # as in zlib, the highest bit stands for x^0


def crc_of_blocks(blocks: Iterable[bytes | memoryview], progress: Progress, copy: IO[bytes] | None = None) -> int:
    crc = 0
    for block in blocks:
        crc = zlib.crc32(block, crc)
        if copy:
            copy.write(block)
        progress()
    return crc


def crc_of_file(location: str, progress: Progress) -> int:
    if not storage.is_local(location):
        return crc_of_blocks(storage.read_blocks(location), progress)
    path = storage.normalize(location)
    size = os.path.getsize(path)
    share = max(_SMALLEST_SHARE, -(-size // _THREADS))
    lengths = {start: min(share, size - start) for start in range(0, size, share)}
    calls = [
        Background(partial(crc_of_blocks, _blocks(path, *part), progress), "cosmos-checksum")
        for part in lengths.items()
    ]
    for call in calls:
        call.done(None)
    crc = 0
    for call, length in zip(calls, lengths.values(), strict=True):
        crc = _shifted(crc, 8 * length) ^ call.result()
    return crc


def _blocks(path: str, start: int, length: int) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(min(length, _BLOCK)))
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        while count := file.readinto(buffer[:length]):
            length -= count
            yield buffer[:count]


def _shifted(crc: int, bits: int) -> int:
    """What a checksum adds to that of so many bits that follow it: its product with x^bits."""
    power = 1 << 30
    while bits:
        crc = _product(crc, power) if bits & 1 else crc
        power, bits = _product(power, power), bits >> 1
    return crc


def _product(a: int, b: int) -> int:
    product = 0
    for place in reversed(range(32)):
        product ^= b * (a >> place & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product
