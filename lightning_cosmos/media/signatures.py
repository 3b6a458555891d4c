"""What a file is, by its first bytes, because downloads often have the wrong extension."""

import re
from typing import Literal

from lightning_cosmos.storage.reading import Source, UnreadableFile

Family = Literal["still", "animation", "gif", "video"]

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG"
_STILLS = (JPEG, PNG, b"BM", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEAD_BYTES = 256
_WEBP_ANIMATION_FLAG = 0x02
_TEXT_START = rb"(?is)(\xef\xbb\xbf)?\s*"
_REFUSALS = {
    rb"\Z": "the file is empty; copy it again",
    _TEXT_START + rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    _TEXT_START + rb"(<\?xml.*)?<(!doctype )?svg": "SVG drawings are not supported; export it as PNG",
    _TEXT_START + rb"""(<(!doctype|!--|html|head|body|\?xml|error)|\{\s*")""": (
        "not a video or image, but a web page or a server's error message; download it again"
    ),
    rb"(?s).{4}ftyp(hei[cx]|hev[cx]|mif1)": "HEIC photos are not supported; export it as JPEG",
    rb"(?s)\xff\x0a|.{4}JXL ": "JPEG XL is not supported; export it as PNG",
    rb"PK\x03\x04": "not a video or image, but a zip archive; unpack it",
}


def family_of(source: Source) -> Family:
    """All that is not recognised counts as video, for FFmpeg to judge."""
    source.seek(0)
    head = source.read(_HEAD_BYTES)
    brands = head[8 : int.from_bytes(head[:4])] if head[4:8] == b"ftyp" else b""
    if b"avis" in brands or (head.startswith(PNG) and _is_animated_png(source)):
        return "animation"
    if head[8:16] == b"WEBPVP8X" and int.from_bytes(head[20:21]) & _WEBP_ANIMATION_FLAG:
        return "animation"
    if head.startswith(_STILLS) or head[8:12] == b"WEBP" or b"avif" in brands:
        return "still"
    for pattern, reason in _REFUSALS.items():
        if re.match(pattern, head):
            raise UnreadableFile(reason)
    return "gif" if head.startswith(b"GIF8") else "video"


def _is_animated_png(source: Source) -> bool:
    source.seek(8)
    while len(chunk := source.read(8)) == 8 and chunk[4:].isalpha() and chunk[4:] not in (b"acTL", b"IDAT"):
        source.seek(source.tell() + int.from_bytes(chunk[:4]) + 4)
    return chunk[4:] == b"acTL"
