"""One caption, from a file of its own or from a table's cells."""

import functools
import json
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_cosmos.data.folders import names
from lightning_cosmos.errors import listed
from lightning_cosmos.storage import Location
from lightning_cosmos.storage.reading import UnreadableFile, decode_text, read_whole

MAX_CAPTION_CHARACTERS = 20_000  # text encoders read 512 tokens, about 2,500 characters
MAX_JSON_CAPTION_BYTES = 1 << 20

# Keys of the JSON captions that Cosmos 3 trains on. Other annotations often have the second kind too.
_TELLING_KEYS = {"subjects", "background_setting", "aesthetics", "cinematography", "style_medium", "temporal_caption"}
_STRUCTURED_KEYS = _TELLING_KEYS | {"lighting", "context", "actions", "segments"}
_STRUCTURED_KEYS |= {"resolution", "aspect_ratio", "duration", "fps"}

Warn = Callable[[str], None]  # takes what the user should know about a file that was read all the same


def check_length(caption: str) -> str:
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise UnreadableFile(f"{len(caption):,} characters is over the limit of {MAX_CAPTION_CHARACTERS:,}; shorten it")
    return caption


def read_caption(location: Location, warn: Warn, column: str | None = None) -> str:
    """`column` is the key to take from a JSON file."""
    if names.extension(str(location)) == "json":
        text = decode_text(read_whole(location, MAX_JSON_CAPTION_BYTES), warn)
        return check_length(_json_caption(parse_json(text), column, warn)) if text.strip() else ""
    text = decode_text(read_whole(location, 4 * MAX_CAPTION_CHARACTERS + 1024), warn)
    if text.startswith("{\\rtf"):
        raise UnreadableFile("rich text, not plain text; save it as plain text")
    return check_length(tidy(text))


def parse_json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        around = text[: error.pos].rstrip()[-1:] + text[error.pos :].replace(" ", "")[:2]
        cause = "a trailing comma" if re.search(r",\s*[]}]|^[]}],$", around) else error.msg.removesuffix(" at")
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        near = text[max(error.pos - 30, 0) : error.pos + 10].strip()
        raise UnreadableFile(f"{place} is not valid JSON ({cause}, near {near!r}); correct it") from error
    except (RecursionError, ValueError):
        raise UnreadableFile(f"the JSON from line {first_line} is too deep, or a number too long; correct it") from None


@functools.lru_cache(1024)
def column_name(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def first_caption(record: Mapping[str, Any], columns: Sequence[str], warn: Warn) -> str:
    """The first that is not empty, with a word on those that it wins over."""
    found: dict[str, str] = {}  # caption: column
    for column in columns:
        value = record.get(column)
        for text in value if isinstance(value, list) else () if value is None else (value,):
            text = structured_caption(text) or text
            if not isinstance(text, str):
                raise UnreadableFile(f"has a caption in `{column}` that is not a string; write it as one string")
            # Half of an escaped emoji would crash whatever encodes the caption later.
            if caption := tidy(text).encode(errors="replace").decode():
                found.setdefault(caption, column)
    if len(found) > 1:
        used, *others = dict.fromkeys(found.values())
        if others:
            warn(f"the caption is taken from `{used}`, not from {quoted(others)}; --data.caption_column picks one")
        else:
            warn(f"`{used}` lists several captions for one file; only the first is used")
    return next(iter(found), "")


def quoted(columns: Sequence[str]) -> str:
    return listed([f"`{column[:60]}`" for column in columns], 12) or "none"


def no_caption_column(seen: Sequence[str], wanted: str | None) -> str:
    missing = f"`{wanted}`" if wanted else "known name for a caption"
    return f"no {missing} among {quoted(seen)}; name the caption's column or key with --data.caption_column"


def _json_caption(content: Any, column: str | None, warn: Warn) -> str:
    """Keys may sit one level down, under a captioner's name."""
    record: dict[str, Any] = {}
    if isinstance(content, list) and len(content) == 1 and structured_caption(content[0]):  # as chat models answer
        content = content[0]
    wanted = [column_name(column)] if column else [*names.CAPTION_COLUMNS, *names.CAPTION_LENGTHS]
    if whole := None if column else structured_caption(content):  # a `description` of its lighting is no caption
        content = {key: value for key, value in content.items() if key not in _STRUCTURED_KEYS}
    for key, value in content.items() if isinstance(content, dict) else [("caption", content)]:
        value = (column_name(key) in wanted and structured_caption(value)) or value
        inner = {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
        record |= {column_name(name): item for name, item in inner.items() if _is_text(item)}
    keys = [key for name in wanted for key in record if f".{key}".endswith(f".{name}")]
    if whole:
        if keys := [key for key in keys if any(record[key])]:
            warn(f"the caption is taken from `{keys[0]}`, not from Cosmos 3's keys; remove it to use the whole object")
        else:
            record, keys = {"caption": whole}, ["caption"]
    if not keys:
        raise UnreadableFile(no_caption_column(list(record or (content if isinstance(content, dict) else ())), column))
    return first_caption(record, keys, warn)


def structured_caption(value: Any) -> str | None:
    """An object with words under a telling key, and with another of Cosmos 3's or no other, is one caption."""
    keys = _STRUCTURED_KEYS.intersection(value) if isinstance(value, dict) else set()
    is_structured = any(_has_words(value[key]) for key in keys & _TELLING_KEYS) and len(keys) >= min(2, len(value))
    return json.dumps(value, ensure_ascii=False) if is_structured else None


def _has_words(value: Any) -> bool:
    """In scraped footage, `aesthetics` is a score."""
    waiting = [value]
    for each in waiting:
        waiting += each.values() if isinstance(each, dict) else each if isinstance(each, list) else ()
    return any(isinstance(each, str) and any(map(str.isalpha, each)) for each in waiting)


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) and value else [value]))


def tidy(caption: str) -> str:
    """Captions that look the same become the same, whichever editor saved them."""
    caption = unicodedata.normalize("NFC", caption).replace("\xa0", " ")
    if "\n" in caption or "\r" in caption:
        caption = "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", caption))
    return caption.strip()
