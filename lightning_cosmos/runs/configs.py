"""Finding a config by name, path or URL, and reading it as people save it."""

import difflib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, require
from lightning_cosmos.storage.reading import decode_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels, or an alias contains itself."
_TOO_MANY = f"it has more than the limit of {MAX_VALUES:,} values."


def shipped_configs() -> dict[str, Path]:
    """By name. They are inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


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
        return text, yaml.load(text, _Loader)
    except RecursionError as error:
        raise InputError(f"{source}: {_TOO_DEEP}") from error
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, and put Windows paths and text that has `: ` in 'single quotes'."
        raise InputError(f"{source} is not valid YAML{line}: {error.problem}. {hint}") from error
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{source}: {str(error).splitlines()[0]}") from error


class _Loader(yaml.BaseLoader):
    """Refuses a key that is set twice, and a config past a limit before it is built."""

    composed = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.composed += 1
        require(self.composed <= MAX_VALUES, _TOO_MANY)
        return super().compose_node(parent, index)

    def construct_document(self, node: Any) -> Any:
        require(
            node.id == "mapping", "a config must be a mapping of keys to values, such as `trainer: {max_steps: 5}`."
        )
        require(not any(itertools.islice(_expanded(node, 1), MAX_VALUES, None)), _TOO_MANY)
        return super().construct_document(node)


def _expanded(node: Any, depth: int) -> Iterator[Any]:
    yield node
    if node.id == "scalar":
        return
    require(depth <= MAX_DEPTH, _TOO_DEEP)
    first: dict[str, Any] = {"<<": None}
    for key, _ in node.value if node.id == "mapping" else ():
        if key.id == "scalar" and first.setdefault(key.value, key) not in (key, None):
            raise InputError(f"`{key.value}` is set twice (line {key.start_mark.line + 1}); merge the two.")
    for child in itertools.chain(*node.value) if node.id == "mapping" else node.value:
        yield from _expanded(child, depth + 1)
