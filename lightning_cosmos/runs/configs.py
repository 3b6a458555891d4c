"""Finding a config by name, path or URL, and reading it as people save it."""

import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import yaml

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.runs.shipped import shipped_configs
from lightning_cosmos.storage.text import decode_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded


def read_config(source: str) -> tuple[str, Any]:
    """The text of a config that is within the limits, and its values as strings: None if it has only comments."""
    shipped = shipped_configs()
    name = source.removeprefix("configs/").removesuffix(".yaml")
    location = str(shipped[name]) if name in shipped and not os.path.isfile(source) else source
    try:
        with storage.open_read(location) as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError) as error:
        nearest = difflib.get_close_matches(name, shipped, 1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"The shipped ones are {', '.join(shipped)}."
        raise InputError(f"There is no config file {source}. {hint}") from error
    require(len(data) <= MAX_BYTES, f"{source} is larger than the limit for a config, 1 MiB. Is it the right file?")
    try:
        text = decode_text(data)
        _check_shape(text)
        return text, yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, and put Windows paths and text that has `: ` in 'single quotes'."
        raise InputError(f"{source} is not valid YAML{line}: {error.problem}. {hint}") from error
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{source}: {str(error).splitlines()[0]}") from error


def likely_data_root(args: Sequence[str]) -> str | None:
    """The data folder that these options name, as far as can be told without the parser and its imports."""
    words = [word for argument in args for word in (argument.split("=", 1) if argument[:2] == "--" else [argument])]
    root = None
    for flag, value in pairwise(words):
        if flag == "--data.root":
            root = value
        elif flag in ("--config", "-c") and storage.is_local(value) and not _is_a_stream(value):
            with suppress(Exception):  # the parser will say what is wrong
                data = read_config(value)[1]["data"]
                root = data.get("init_args", data)["root"]
    return root if isinstance(root, str) and os.path.isdir(os.path.expanduser(root)) else None


def _is_a_stream(path: str) -> bool:
    """Such as /dev/stdin or the shell's `<(...)`, which can be read only once."""
    return os.path.exists(path) and not os.path.isfile(path)


def _check_shape(text: str) -> None:
    """Works on the parser's events, so that a config past a limit is refused before it is built."""
    values = 0
    anchors: dict[str, int] = {}
    open_nodes: list[tuple[str | None, int, dict[object, None] | None]] = []  # anchor, values before it, a map's items
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before, _ = open_nodes.pop()
            anchors[anchor or ""] = values - before
        if not isinstance(event, yaml.NodeEvent):
            continue
        is_map = isinstance(event, yaml.MappingStartEvent)
        require(
            open_nodes or is_map, "a config must be a mapping of keys to values, such as `trainer: {max_steps: 5}`."
        )
        if open_nodes and (items := open_nodes[-1][2]) is not None:
            key = getattr(event, "value", None) if len(items) % 2 == 0 else None
            line = event.start_mark.line + 1  # type: ignore[union-attr]
            require(key in (None, "<<") or key not in items, f"`{key}` is set twice (line {line}); merge the two.")
            items[object() if key in (None, "<<") else key] = None
        if isinstance(event, yaml.AliasEvent):
            require(all(event.anchor != node[0] for node in open_nodes), f"the alias *{event.anchor} contains itself.")
            values += anchors.get(event.anchor or "", 1)
        else:
            values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values, {} if is_map else None))
        require(len(open_nodes) <= MAX_DEPTH, f"it is nested deeper than the limit of {MAX_DEPTH} levels.")
        require(values <= MAX_VALUES, f"it has more than the limit of {MAX_VALUES:,} values.")
