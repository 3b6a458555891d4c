"""Captions from text files, and from the rows of a metadata.csv or metadata.jsonl."""

import csv
import functools
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_cosmos.errors import InputError, printable, require
from lightning_cosmos.storage import Location
from lightning_cosmos.storage.reading import UnreadableFile, decode_text, read_whole

MAX_CAPTION_CHARACTERS = 20_000  # text encoders read 512 tokens, about 2,500 characters
MAX_METADATA_BYTES = 1 << 30
METADATA_NAMES = ("metadata.csv", "metadata.jsonl")

_NAME_COLUMNS = ("file_name", "filename")
_CAPTION_COLUMNS = ("text", "caption", "prompt")
_EXPECTED_COLUMNS = "file_name and one of text, caption or prompt"
_HEADER_SEARCH_LINES = 20  # spreadsheets put titles above the header


class MetadataRow(NamedTuple):
    line: int
    file_name: str
    caption: str


def check_length(caption: str) -> str:
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise UnreadableFile(f"{len(caption):,} characters is over the limit of {MAX_CAPTION_CHARACTERS:,}; shorten it")
    return caption


def read_caption(location: Location) -> str:
    text = decode_text(read_whole(location, 4 * MAX_CAPTION_CHARACTERS + 1024))
    if text.startswith("{\\rtf"):
        raise UnreadableFile("rich text, not plain text; save it as plain text")
    return check_length(_tidy(text))


def read_metadata(location: Location) -> list[MetadataRow]:
    """A mistake here could miscaption many files, so it is an error that names the line, not a skipped file."""
    try:
        text = decode_text(read_whole(location, MAX_METADATA_BYTES))
        rows = _csv_rows if str(location).lower().endswith(".csv") else _jsonl_rows
        return list(rows(text)) if text.strip() else []
    except InputError as error:
        raise InputError(f"{printable(str(location))}: {error}") from None


def _tidy(caption: str) -> str:
    """Captions that look the same become the same, whichever editor saved them."""
    caption = unicodedata.normalize("NFC", caption).replace("\xa0", " ")
    if "\n" in caption or "\r" in caption:
        caption = "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", caption))
    return caption.strip()


@functools.lru_cache
def _column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _row(line: int, record: dict[str, Any]) -> MetadataRow:
    file_name = next(filter(None, map(record.get, _NAME_COLUMNS)), "")
    captions = [record[name] for name in _CAPTION_COLUMNS if record.get(name) is not None]
    if not all(isinstance(value, str) for value in (file_name, *captions)):
        raise InputError(f"line {line} has a file name or caption that is not a string; write each as one string")
    require(file_name.strip(), f"line {line} has no file_name; fill it in or delete the line")
    # Half of an escaped emoji would crash whatever encodes the caption later.
    caption = next(filter(None, map(_tidy, captions)), "").encode(errors="replace").decode()
    return MetadataRow(line, file_name.strip(), caption)


def _table(lines: list[str]) -> tuple[int, list[str], Any]:
    """The number of lines above the header, its names, and a reader of the rest."""
    for above, header in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in ",;\t|":
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
            names = list(map(_column_name, next(csv.reader([header[:10_000].rstrip(f"\r\n {delimiter}")], **dialect))))
            if set(names) & set(_NAME_COLUMNS) and set(names) & set(_CAPTION_COLUMNS):
                return above, names, csv.reader(lines[above + 1 :], strict=True, **dialect)
    raise InputError(f"no header row with {_EXPECTED_COLUMNS}; add one (the file starts with {lines[0][:60]!r})")


def _csv_rows(text: str) -> Iterator[MetadataRow]:
    above, names, table = _table(io.StringIO(text, newline="").readlines())
    line = above + 2
    try:
        for cells in table:
            surplus = "".join(cells[len(names) :]).strip()
            record = dict(reversed(list(zip(names, cells, strict=False))))  # of two columns with one name, the first
            require(not surplus, f"line {line} has more cells than the header; quote captions that hold its separator")
            if "".join(record.get(name, "") for name in _NAME_COLUMNS + _CAPTION_COLUMNS).strip():
                yield _row(line, record)
            line = above + 2 + table.line_num
    except csv.Error as error:
        raise InputError(
            f"line {line} is not valid CSV ({error}); close each quoted caption, and double the quotes inside it"
        ) from None


def _jsonl_rows(text: str) -> Iterator[MetadataRow]:
    columns: set[str] = set()
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
        if content := content.strip().lstrip("\ufeff"):  # files joined end to end keep their byte order marks
            try:
                record = {_column_name(key): value for key, value in json.loads(content, strict=False).items()}
            except (ValueError, RecursionError, AttributeError):
                raise InputError(
                    f"line {line} is not a JSON object; write one a line, with {_EXPECTED_COLUMNS}"
                ) from None
            columns.update(record)
            yield _row(line, record)
    require(columns & set(_CAPTION_COLUMNS), f"no line has a caption; give each {_EXPECTED_COLUMNS}")
