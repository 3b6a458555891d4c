"""Text files as editors and spreadsheets save them."""

import codecs

from lightning_cosmos.errors import InputError


def decode_text(data: bytes) -> str:
    """Decode UTF-8 with or without a byte order mark, UTF-16 or cp1252. Anything else is an InputError."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 4 * data.count(0) > len(data):  # UTF-16 without a mark: Latin letters have a zero high byte
        encodings = ["utf-16-le" if data[1::2].count(0) >= data[::2].count(0) else "utf-16-be"]
    else:
        encodings = ["utf-8"] if data.startswith(codecs.BOM_UTF8) else ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff")
    raise InputError("not text in UTF-8, UTF-16 or cp1252, or it holds NUL bytes; save it as UTF-8")
