"""The rows of a metrics file: strict JSON, one object a step."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, listed, log, printable

TRAIN_FILE = "metrics.jsonl"
EVAL_FILE = "metrics.eval.jsonl"
PARTS = ".parts"  # ends the name of the folder where a remote run that is still going keeps its newest rows
STEP = "global_step"
EVALUATION = "evaluated_at"  # tells apart the evaluations of one step

Row = dict[str, Any]


def to_json(value: Any) -> Any:
    """Tensors and arrays become numbers and lists; NaN and infinities become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)


def encode(rows: Iterable[Row]) -> bytes:
    return "".join(f"{json.dumps(row, allow_nan=False)}\n" for row in rows).encode()


def place(row: Row) -> tuple[int, str]:
    """Rows with the same place are one row."""
    return row[STEP], str(row.get(EVALUATION, ""))


def merge(rows: Iterable[Row]) -> list[Row]:
    """Each place once, in order. Of two values for one key the later wins."""
    by_place: dict[tuple[int, str], Row] = {}
    for row in rows:
        by_place.setdefault(place(row), {}).update(row)
    return [by_place[key] for key in sorted(by_place)]


def spare_of(file: str) -> str:
    """Where the rows wait that a local file cannot take."""
    return str(storage.cache_dir("unsent", file) / storage.name(file))


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError, TypeError, LookupError, OverflowError):
        row = json.loads(line, parse_constant=lambda _: None)
        if (step := int(row[STEP])) == float(row[STEP]):  # pandas may have written it back as 1.0
            return {**row, STEP: step}
    return None


def _rows_in(file: str) -> list[Row]:
    try:
        lines = storage.read_bytes(file).splitlines(keepends=True)
    except FileNotFoundError:
        return []
    rows = {number: _parse(line) for number, line in enumerate(lines, 1) if line.strip()}
    # A kill can tear the last line, and a live run may be writing it.
    if others := [str(number) for number, row in rows.items() if not row and lines[number - 1].endswith(b"\n")]:
        log.warning(
            f"{printable(storage.redact(file))}: passing over line {listed(others)}. Each line must be one JSON object "
            f"with a whole `{STEP}`."
        )
    return [row for row in rows.values() if row]


def read_rows(file: str) -> list[Row]:
    """The rows of a file, its parts and its spare; none if it is missing. Torn lines are passed over."""
    parts = [storage.join(file + PARTS, name) for name in storage.list_names(file + PARTS)]
    rows = [row for source in [file, *parts] for row in _rows_in(source)]
    if os.path.isdir(storage.parent(file)) and os.path.exists(spare := spare_of(file)):
        # Either may be the stale one: the run may have gone on elsewhere, or the file may have missed a rewind.
        rows = sorted([*rows, *_rows_in(spare)], key=lambda row: str(row.get("created_at", "")))
    return merge(rows)


def load_metrics(run: storage.Location, *, filename: str = TRAIN_FILE) -> list[Row]:
    """A run's metrics, one dict a step: `pandas.DataFrame(load_metrics(run))`. The run may be live, or on S3."""
    if storage.name(run).lower().endswith(".jsonl"):
        run, filename = storage.parent(run), storage.name(run)
    rows = read_rows(storage.join(run, filename))
    if not rows and not storage.list_names(run):
        raise InputError(f"There is no run at {run}. Give the folder that holds {filename}.")
    return rows
