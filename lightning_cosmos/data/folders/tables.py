"""Files that caption many clips: CSV, JSON Lines, JSON, and parallel lists. Each becomes the same rows."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.captions import (
    Warn,
    column_name,
    first_caption,
    no_caption_column,
    parse_json,
    quoted,
)
from lightning_cosmos.errors import InputError, printable
from lightning_cosmos.storage.reading import Source, UnavailableFile, UnreadableFile, decode_text, read_whole

MAX_TABLE_BYTES = 1 << 30

_HEADER_SEARCH_LINES = 20  # spreadsheets put titles above the header
_PREVIEW_BYTES = 1 << 16
_MEDIA_NAME = re.compile(rf"\w\.({'|'.join(sorted(names.MEDIA_EXTENSIONS))})\b", re.IGNORECASE)
_TELLING_NAME = re.compile(r"(caption|prompt|meta)[^/]*$|(captions|prompts|metas)/[^/]*$", re.IGNORECASE)

Records = list[tuple[int, dict[str, Any]]]  # each with its line or item number


class Row(NamedTuple):
    number: int
    file_name: str
    caption: str
    others: tuple[tuple[str, str], ...]  # each further column that names a clip or image, and that name


@dataclass
class Table:
    path: str
    rows: list[Row] = field(default_factory=list)
    unit: str = "line"  # what a row's number counts
    notes: dict[str, None] = field(default_factory=dict)
    problem: str = ""  # why it gives no captions
    is_malformed: bool = False
    mentions_captions: bool = False
    mentions_media: bool = False

    def note(self, message: str) -> None:
        self.notes[message] = None


def read_table(location: str, path: str, choice: names.CaptionChoice, file_lists: Sequence[str] = ()) -> Table:
    """Whatever is wrong with the content goes in `problem`. A file about something else has neither that nor rows.

    `file_lists` are the names of the lists beside it, if it is a list of captions.
    """
    table = Table(path, mentions_captions=bool(names.CAPTION_WORD.search(path)))
    try:
        with Source(location) as source:
            preview = source.read(_PREVIEW_BYTES).replace(b"\0", b"").decode("latin-1")
        is_pointer = preview.startswith("version https://git-lfs")
        table.mentions_media = bool(file_lists or is_pointer or _MEDIA_NAME.search(preview))
        table.mentions_captions |= bool(is_pointer or names.CAPTION_WORD.search(preview))
        if table.mentions_media or table.mentions_captions or _TELLING_NAME.search(path) or path == choice.caption_file:
            _fill(table, location, choice, file_lists)
    except UnreadableFile as error:
        if isinstance(error, UnavailableFile) and not storage.is_local(location):  # an outage must not drop captions
            raise InputError(f"{printable(location)} {error}") from error
        table.rows, table.problem, table.is_malformed = [], str(error), True
    return table


def _fill(table: Table, location: str, choice: names.CaptionChoice, file_lists: Sequence[str]) -> None:
    text, kind = decode_text(read_whole(location, MAX_TABLE_BYTES), table.note), names.extension(table.path)
    if not text.strip():
        return
    chosen_caption, chosen_file = (name and column_name(name) for name in (choice.caption_column, choice.file_column))
    caption_columns: Sequence[str] = (chosen_caption,) if chosen_caption else names.CAPTION_COLUMNS
    file_columns: Sequence[str] = (chosen_file,) if chosen_file else names.FILE_COLUMNS
    if file_lists:
        lists = {name: storage.join(storage.parent(location), name) for name in file_lists}
        records, file_columns = _list_records(text, lists, table.note), tuple(file_lists)
    elif kind in ("json", "jsonl"):
        records = _json_records(table, text, is_chosen=table.path == choice.caption_file)
    else:
        records = list(_csv_records(text, file_columns, caption_columns))
    if not records:
        return

    seen = list(dict.fromkeys(column for _, record in records for column in record))
    file_columns = tuple(column for column in file_columns if column in seen)
    caption_columns = tuple(column for column in caption_columns if column in seen)
    caption_columns = tuple(name for name in caption_columns if name in names.MAIN_CAPTION_COLUMNS) or caption_columns
    if not file_columns and not chosen_file:
        naming = tuple(column for column, cell in records[0][1].items() if _names_media(cell))
        file_columns = naming if len(naming) == 1 else ()
    if not file_columns:
        missing = f"`{chosen_file}`" if chosen_file else "single column of file names"
        table.problem = f"no {missing} among {quoted(seen)}; add a header row, or name it with --data.file_column"
        return
    if not caption_columns:
        table.problem = no_caption_column(seen, choice.caption_column)
    for number, record in records:
        for column in filter(None, (chosen_caption, chosen_file)):
            if type(record.get(column)) is int:  # a class label or an id
                record[column] = str(record[column])
        try:
            if row := _row(number, record, file_columns, first_caption(record, caption_columns, table.note)):
                table.rows.append(row)
        except UnreadableFile as error:
            raise UnreadableFile(f"{table.unit} {number} {error}") from None


def _names_media(cell: Any) -> bool:
    return isinstance(cell, str) and names.extension(cell.rstrip(" \"'”’")) in names.MEDIA_EXTENSIONS


def _row(number: int, record: dict[str, Any], file_columns: Sequence[str], caption: str) -> Row | None:
    filled = [column for column in file_columns if record.get(column) and str(record[column]).strip()]
    if not filled:
        if caption:
            raise UnreadableFile(f"has no {file_columns[0]}; fill it in or delete the row")
        return None
    main = next((column for column in filled if _names_media(record[column])), filled[0])
    if not isinstance(record[main], str):
        raise UnreadableFile(f"has a `{main}` that is not a string; write the file's name as one string")
    others = tuple(
        (column, cell.strip())
        for column, value in record.items()
        if column != main
        for cell in (value if isinstance(value, list) else (value,))
        if _names_media(cell)
    )
    return Row(number, record[main].strip(), caption, others)


def _header(lines: list[str], file_columns: Sequence[str], captions: Sequence[str]) -> tuple[int, str, list[str]]:
    """The number of lines above the header, its delimiter and its names: of the first lines, the likeliest."""
    candidates = []
    for above, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in ",;\t|":
            cells = csv.reader([line[:10_000].rstrip(f"\r\n {delimiter}")], delimiter=delimiter, skipinitialspace=True)
            header = list(map(column_name, next(cells)))
            known = any(name in header for name in file_columns) + any(name in header for name in captions)
            candidates.append(((known, sum(map(bool, header)) > 1, -above), above, delimiter, header))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _csv_records(text: str, file_columns: Sequence[str], captions: Sequence[str]) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TABLE_BYTES))  # a long caption costs only its own file
    lines = io.StringIO(text, newline="").readlines()
    above, delimiter, header = _header(lines, file_columns, captions)
    reader = csv.reader(lines[above + 1 :], strict=True, delimiter=delimiter, skipinitialspace=True)
    line = above + 2
    if any(map(_names_media, header)):
        raise UnreadableFile(f"no header row; add one such as file_name,text (it starts with {lines[above][:60]!r})")
    try:
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                raise UnreadableFile(f"line {line} has more cells than the header; quote captions with a {delimiter!r}")
            if "".join(cells).strip():
                record: dict[str, str] = {}
                for name, cell in zip(header, cells + [""] * len(header), strict=False):
                    record.setdefault(name, cell)  # of two columns with one name, the first
                yield line, record
            line = above + 2 + reader.line_num
    except csv.Error as error:
        raise UnreadableFile(
            f"line {line} is not valid CSV ({error}); close each quoted caption, and double the quotes inside it"
        ) from None


def _json_records(table: Table, text: str, is_chosen: bool) -> Records:
    has_lines = names.extension(table.path) == "jsonl" or re.match(r"\s*\{.*\}[ \t]*[\r\n]+\s*\{", text)
    if has_lines and not text.lstrip().startswith("["):
        lines = enumerate(io.StringIO(text, newline=None), 1)
        # Files joined end to end keep their byte order marks.
        items = [(n, parse_json(content, n)) for n, line in lines if (content := line.rstrip().lstrip("\ufeff"))]
    else:
        table.unit, content = "item", parse_json(text)
        items = list(enumerate(_items(content, is_chosen or bool(_TELLING_NAME.search(table.path))), 1))
        if content and not items:
            table.problem = (
                "it has no clip's or image's name, and holds no known kind of table; rename it, or pick it with "
                "--data.caption_file"
            )
    for number, item in items:
        if not isinstance(item, dict):
            raise UnreadableFile(f"{table.unit} {number} is not a JSON object; write each row as one")
    return [(number, {column_name(key): value for key, value in item.items()}) for number, item in items]


def _items(content: Any, holds_captions: bool) -> list[Any]:
    """A list of rows, bare or as an object's only list; one row; or an object with a row or caption for each file."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) and any(isinstance(item, dict) for item in content) else []
    if any(_names_media(content.get(column)) for column in names.FILE_COLUMNS):
        return [content]
    values, by_name = list(content.values()), any(map(_names_media, content))
    if all(isinstance(value, dict) for value in values):
        if by_name or any(isinstance(row.get(column), str) for row in values for column in names.CAPTION_COLUMNS):
            return [{"file_name": name, **row} for name, row in content.items()]
    elif by_name and holds_captions:  # under another name, the texts could be checksums or splits
        return [{"file_name": name, "caption": caption} for name, caption in content.items()]
    lists = [value for value in values if isinstance(value, list)]
    return _items(lists[0], False) if len(lists) == 1 else []


def _list_records(captions: str, file_lists: dict[str, str], warn: Warn) -> Records:
    """Line N of each list belongs to sample N. A list of images beside one of clips holds their first frames."""
    columns = {"caption": _lines(captions)}
    for name, location in file_lists.items():
        try:
            columns[name] = _lines(decode_text(read_whole(location, MAX_TABLE_BYTES), warn))
        except UnreadableFile as error:
            raise type(error)(f"its list {name}: {error}") from None
    filled = {name: [line for line in lines if line[1]] for name, lines in columns.items()}
    for lists in (filled, columns):  # an empty line is a spacer if that makes the lists match, else an empty caption
        matching = {name: lines for name, lines in lists.items() if len(lines) == len(lists["caption"])}
        if len(matching) > 1:
            numbers = [number for number, _ in lists["caption"]]
            return [(n, {name: lines[i][1] for name, lines in matching.items()}) for i, n in enumerate(numbers)]
    counts = " and ".join(f"{name} {len(filled[name]):,}" for name in file_lists)
    raise UnreadableFile(f"it has {len(filled['caption']):,} lines and {counts}; give each file one line in each list")


def _lines(text: str) -> list[tuple[int, str]]:
    return [(number, line.strip()) for number, line in enumerate(io.StringIO(text, newline=None), 1)]
