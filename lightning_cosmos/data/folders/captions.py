"""Captions from text files, and from the rows of a metadata.csv or metadata.jsonl."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from lightning_cosmos.errors import InputError, printable
from lightning_cosmos.storage import Location
from lightning_cosmos.storage.reading import UnreadableFile, read_whole
from lightning_cosmos.storage.text import decode_text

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
    data = read_whole(location, 4 * MAX_CAPTION_CHARACTERS + 1024)
    try:
        text = decode_text(data)
    except InputError as error:
        raise UnreadableFile(str(error)) from None
    if text.startswith("{\\rtf"):
        raise UnreadableFile("rich text, not plain text; save it as plain text")
    return check_length(_tidy(text))


def read_metadata(location: Location) -> list[MetadataRow]:
    """A mistake here could miscaption many files, so it is an error that names the line, not a skipped file."""
    try:
        text = decode_text(read_whole(location, MAX_METADATA_BYTES))
        return list(_csv_rows(text) if str(location).lower().endswith(".csv") else _jsonl_rows(text))
    except InputError as error:
        raise InputError(f"{printable(str(location))}: {error}") from None


def _tidy(caption: str) -> str:
    """Captions that look the same become the same, whichever editor saved them."""
    caption = unicodedata.normalize("NFC", caption).replace("\xa0", " ")
    if "\n" in caption or "\r" in caption:
        caption = "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", caption))
    return caption.strip()


def _column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _row(line: int, file_name: str, captions: list[str]) -> MetadataRow:
    if not file_name.strip():
        raise InputError(f"line {line} has no file_name; fill it in or delete the line")
    return MetadataRow(line, file_name.strip(), next(filter(None, map(_tidy, captions)), ""))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in ",;\t|":
            columns = [_column_name(cell.strip().strip('"')) for cell in line[:10_000].split(delimiter)]
            if set(columns) & set(_NAME_COLUMNS) and set(columns) & set(_CAPTION_COLUMNS):
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
                return index, delimiter, [_column_name(cell) for cell in cells]
    raise InputError(f"no header row with {_EXPECTED_COLUMNS}; add one (the file starts with {lines[0][:60]!r})")


def _csv_rows(text: str) -> Iterator[MetadataRow]:
    if not text.strip():
        return
    lines = io.StringIO(text, newline="").readlines()
    header, delimiter, columns = _find_header(lines)
    name_at = next((columns.index(name) for name in _NAME_COLUMNS if name in columns), None)
    captions_at = [columns.index(name) for name in _CAPTION_COLUMNS if name in columns]
    if name_at is None or not captions_at:
        raise InputError(f"line {header + 1} is quoted as one cell; give {_EXPECTED_COLUMNS} a column each")
    width = max(index for index, name in enumerate(columns) if name) + 1
    reader = csv.reader(lines[header + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header + 2
    try:
        for cells in reader:
            if len(cells) > width and "".join(cells[width:]).strip():
                raise InputError(f"line {line} has more cells than the header; quote captions that hold {delimiter!r}")
            cells += [""] * (width - len(cells))
            captions = [cells[index] for index in captions_at]
            if (cells[name_at] + "".join(captions)).strip():
                yield _row(line, cells[name_at], captions)
            line = header + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"line {line} is not valid CSV ({error}); close each quoted caption, and double the quotes inside it"
        ) from None


def _jsonl_rows(text: str) -> Iterator[MetadataRow]:
    has_rows = has_captions = False
    for line, content in enumerate(io.StringIO(text, newline=None), 1):
        content = content.strip().lstrip("\ufeff")  # files joined end to end keep their byte order marks
        if not content:
            continue
        try:
            record = json.loads(content, strict=False)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"line {line} is not a JSON object; write one a line, with {_EXPECTED_COLUMNS}")
        if "file_name" not in record or record.keys().isdisjoint(_CAPTION_COLUMNS):
            record = {_column_name(key): value for key, value in record.items()}
        file_name = record.get("file_name") or record.get("filename") or ""
        captions = [record[name] for name in _CAPTION_COLUMNS if record.get(name) is not None]
        if not all(isinstance(value, str) for value in (file_name, *captions)):
            raise InputError(f"line {line} has a file name or caption that is not a string; write each as one string")
        has_rows, has_captions = True, has_captions or not record.keys().isdisjoint(_CAPTION_COLUMNS)
        # Half of an escaped emoji would crash whatever encodes the caption later.
        yield _row(line, file_name, [caption.encode(errors="replace").decode() for caption in captions])
    if has_rows and not has_captions:
        raise InputError(f"no line has a caption; give each {_EXPECTED_COLUMNS}")
