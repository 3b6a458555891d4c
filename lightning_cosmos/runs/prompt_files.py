"""A file of prompts: a line of text, or an entry of a JSON list, for each video."""

import re
from contextlib import suppress
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.captions import check_length, parse_json, structured_caption, tidy
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.storage.reading import decode_text, read_whole

MAX_BYTES = 16 << 20


def read_prompts(file: storage.Location) -> list[list[str]]:
    """For each video, the prompts of its chunks."""
    shown, kind = storage.redact(str(file)), names.extension(storage.name(file))
    try:
        require(kind in ("txt", "json", ""), "give a .txt file with a prompt on each line, or a .json list of them")
        text = decode_text(read_whole(file, MAX_BYTES), lambda note: log.warning(f"{shown}: {note}."))
        require(not text.startswith("{\\rtf"), "rich text, not plain text; save it as plain text")
        videos = _from_json(parse_json(text)) if kind == "json" else _from_lines(text)
        require(videos, "there is no prompt in it; write one for each video")
        # Half of an escaped emoji would crash the text encoder.
        return [[check_length(tidy(each)).encode(errors="replace").decode() for each in video] for video in videos]
    except InputError as error:
        raise InputError(f"{shown}: {error}.") from error


def _from_lines(text: str) -> list[list[str]]:
    if _is_structured(text):  # a clip's caption file, on any number of lines
        return _from_json(parse_json(text))
    lines = [line for line in re.split(r"[\r\n]", text) if line.strip()]
    is_json = re.match(r'\s*(\[\s*[\[{]?\s*"|\{\s*")', text) and not _is_structured(lines[0])
    require(not is_json, "it looks like JSON; end its name in .json")
    return [[line] for line in lines]


def _is_structured(text: str) -> bool:
    with suppress(InputError):
        return structured_caption(parse_json(text)) is not None
    return False


def _from_json(content: Any) -> list[list[str]]:
    content = [content] if structured_caption(content) else content
    require(isinstance(content, list), 'it is no list; write ["a prompt", ["one chunk", "the next"]]')
    videos = [entry if isinstance(entry, list) else [entry] for entry in content]
    videos = [[structured_caption(each) or each for each in video] for video in videos]
    for number, video in enumerate(videos, 1):
        are_texts = video and all(isinstance(each, str) for each in video)
        require(are_texts, f"entry {number} is neither a prompt nor a list of them; write it as a string")
    return videos
