"""Finding a policy's inputs under the names that a client or a simulator gives them."""

import re
from collections.abc import Mapping
from typing import Any

from lightning_cosmos.errors import InputError, listed, require
from lightning_cosmos.robot import TASK, Robot

_FOR_THE_ONLY_CAMERA = ("pixels", "image", "primary_image")
_FOR_THE_ONLY_STATE = ("state", "proprio", "agent_pos", "observation")
_FOR_THE_TASK = ("prompt", "task_description")
_OPENPI_CAMERAS = {"cam_high": "primary_image", "cam_left_wrist": "left_wrist_image"}
_OPENPI_CAMERAS |= {"cam_right_wrist": "right_wrist_image"}
_MAX_DEPTH = 4


def flattened(fields: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with `/` between the keys."""
    flat = {}
    for key, value in fields.items():
        nests = isinstance(value, Mapping) and prefix.count("/") < _MAX_DEPTH
        flat.update(flattened(value, f"{prefix}{key}/") if nests else {f"{prefix}{key}": value})
    return flat


def parse_renames(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        require(all(pair.partition("=")), f"--rename takes THEIR_NAME=FEATURE, not {pair!r}.")
    return dict(pair.split("=", 1) for pair in pairs)


class Names:
    """A feature is found by `rename`, else by its own name, else by the last part of that, else by a usual name."""

    def __init__(self, robot: Robot, rename: Mapping[str, str] | None) -> None:
        self.rename = dict(rename or {})
        self.usual = {camera: _FOR_THE_ONLY_CAMERA * (len(robot.cameras) == 1) for camera in robot.cameras}
        self.usual |= {name: _FOR_THE_ONLY_STATE * (len(robot.state) == 1) for name in robot.state}
        self.usual[TASK] = _FOR_THE_TASK
        for feature in self.rename.values():
            require(feature in self.usual, f"The policy has no input {feature}. Rename to {listed(self.usual, 12)}.")

    def observation(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """`fields` is flat. Those that are not used stay, so that a message can list them."""
        spare = [key for key in fields if key not in self.usual and key not in self.rename]
        endings, found = [_last_part(feature) for feature in self.usual], dict[str, Any]()
        for feature, usual in self.usual.items():
            is_distinct = endings.count(_last_part(feature)) == 1
            choices = (
                [key for key in fields if self.rename.get(key) == feature],
                [key for key in fields if key == feature and key not in self.rename],
                [key for key in spare if _last_part(key) == _last_part(feature) and is_distinct],
                [key for key in spare if _last_part(key) in usual and _last_part(key) not in endings],
            )
            keys = next(filter(None, choices[: 2 if feature in self.rename.values() else None]), [])
            if len(keys) > 1:
                raise InputError(f"{listed(keys)} could each be {feature}. Send one, or choose with --rename.")
            found |= {feature: fields[keys[0]]} if keys else {}
        return {key: fields[key] for key in spare} | found


def _last_part(name: str) -> str:
    last = re.split(r"[./]", name)[-1]
    return _OPENPI_CAMERAS.get(last, last)
