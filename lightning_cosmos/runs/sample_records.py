"""What a sampled file says of its making: JSON in its comment."""

import json
from collections.abc import Mapping
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, explained
from lightning_cosmos.media.writing import OUTPUT_MARK, read_comment


def as_comment(record: Mapping[str, Any], suffix: str) -> str:
    """The mark must be near an end of the file, however long the prompts: an mp4's comment comes last."""
    marked = {**record, "note": OUTPUT_MARK} if suffix == ".mp4" else {"note": OUTPUT_MARK, **record}
    return json.dumps(marked, ensure_ascii=False, default=str).encode(errors="backslashreplace").decode()


def sample_record(file: storage.Location) -> dict[str, Any]:
    """The prompts, seed, weights and settings that `cosmos sample` made a video or a picture with."""
    problem, remedy = f"{storage.redact(str(file))} has no record", "Give a file as `cosmos sample` wrote it."
    with explained(InputError, problem, remedy):
        record = json.loads(read_comment(file))
        del record["note"]
    return record
