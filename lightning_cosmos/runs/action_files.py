"""A file of actions for a world model: a row of numbers for each step."""

import csv
import io
import re
from typing import Any

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.data.episodes import bridge
from lightning_cosmos.data.episodes.parts import finite
from lightning_cosmos.data.episodes.poses import relative_actions
from lightning_cosmos.data.folders import names
from lightning_cosmos.data.folders.captions import parse_json
from lightning_cosmos.errors import InputError, explained, log, require
from lightning_cosmos.robot import Robot
from lightning_cosmos.storage.reading import decode_text, read_whole

MAX_BYTES = 64 << 20
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf)", re.IGNORECASE | re.ASCII)
_COMMENT = re.compile(r"\s*#(\s|$)")  # a spreadsheet's errors start with # too
_MISSING = re.compile(r"#\S+[!?]|#+|#?N[/.]?[ADV]|null|none", re.IGNORECASE)
_FAR_OUTSIDE = 1.0  # times the range in training, beyond its ends


def read_actions(file: storage.Location, robot: Robot) -> np.ndarray:
    """float32 (steps, action width)."""
    shown, kind = storage.redact(str(file)), names.extension(storage.name(file))
    try:
        require(
            kind in ("npy", "json", "csv", "tsv", "txt"), "give a .npy, .json or .csv file with a row for each step"
        )
        data = read_whole(file, MAX_BYTES)
        if kind == "npy":
            with explained(InputError, "it is no array of numbers", "write it with numpy.save"):
                rows = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        else:
            text = decode_text(data, lambda _: None)  # only a heading could be misread
            rows = _from_json(parse_json(text), robot) if kind == "json" else _from_table(text, robot.action_width)
        actions = _checked(rows, robot)
    except InputError as error:
        raise InputError(f"{shown}: {error}.") from error
    _warn_of_units(actions, robot, shown)
    return actions


def _checked(rows: np.ndarray, robot: Robot) -> np.ndarray:
    width, least = robot.action_width, robot.actions_per_frame
    fits = rows.shape[1:] == (width,) or (rows.ndim == 1 and width == 1)
    require(fits and len(rows) >= least, f"it is {rows.shape}; give {least} or more rows of {width} numbers")
    require(rows.dtype.kind in "biuf", "it holds something other than numbers; write them without quotes or gaps")
    return finite("an action", rows)


def _from_json(content: Any, robot: Robot) -> np.ndarray:
    if isinstance(content, dict) and bridge.GRIPPER_KEY in content:
        poses = bridge.poses_in(content)
        return relative_actions(
            poses[:: robot.frame_stride if robot.relative_poses else 1], robot.relative_poses or "euler"
        )
    if isinstance(content, dict):
        keys = [key for key in ("actions", "action") if key in content]
        require(len(keys) == 1, "it needs a list of rows, on its own or under one of the keys actions and action")
        content = content[keys[0]]
    with explained(InputError, "its rows differ in length", "give each as many numbers", ValueError):
        return np.array(content)


def _from_table(text: str, width: int) -> np.ndarray:
    """Lines without a number may come first: a title, and the names of the columns."""
    lines = [(n, line) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip(' \t,;"\xa0')]
    lines = [(number, line) for number, line in lines if not _COMMENT.match(line)]
    require(lines, "it is empty; write a row of numbers for each step")
    delimiter = next((mark for mark in ";\t|," if mark in lines[-1][1]), " ")
    rows: list[list[str]] = []
    for number, line in lines:
        with explained(InputError, f"line {number} is no row of a table", "correct it", csv.Error):
            cells = line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter))
        cells = [cell.strip().strip('"').replace("\u2212", "-") for cell in cells]
        while len(cells) > width and not cells[-1]:
            cells.pop()
        odd = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
        if not rows and len(odd) == len(cells) and not all(map(_MISSING.fullmatch, cells)):
            continue
        require(not odd, f"line {number} has {''.join(odd[:1])[:40]!r} where a number belongs; correct or remove it")
        problem = f"line {number} has {len(cells)} numbers, and an action has {width}"
        require(len(cells) == width, f"{problem}; leave out other columns, such as a time or a row number")
        rows.append(cells)
    return _as_numbers(rows, width)


def _as_numbers(rows: list[list[str]], width: int) -> np.ndarray:
    cells = [cell for row in rows for cell in row]
    commas = [cell for cell in cells if "," in cell]
    may_be_thousands = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    require(
        not commas or not (may_be_thousands or any("." in cell for cell in cells)),
        f"the comma in {''.join(commas[:1])!r} may mark decimals or thousands; write numbers such as 1234.5",
    )
    is_numbered = width > 1 and rows[:1] == [list(map(str, range(width)))]
    problem = f"its first row, {' '.join(cells[:width])}, may be the columns' numbers, as pandas writes them"
    require(not is_numbered, f"{problem}; remove it or, if it is an action, write 0.0 for its 0")
    return np.array([float(cell.replace(",", ".")) for cell in cells]).reshape(-1, width)


def _warn_of_units(actions: np.ndarray, robot: Robot, shown: str) -> None:
    if not robot.statistics:
        return
    low, high = (np.array(robot.statistics[f"actions_{end}"]) for end in ("min", "max"))
    margin = _FAR_OUTSIDE * (high - low) + 1e-4 * (1 + abs(high))
    if len(far := np.argwhere((actions < low - margin) | (actions > high + margin))):
        step, column = far[0]
        found = f"column {column + 1} has {actions[step, column]:.4g} in row {step + 1}"
        log.warning(f"{shown}: {found}, and had {low[column]:.4g} to {high[column]:.4g} in training. Check the units.")
