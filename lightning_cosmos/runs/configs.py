"""Finding a config by name, path or URL, and reading it as people save it."""

import difflib
import os
from pathlib import Path
from typing import Any

import yaml

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, log, require
from lightning_cosmos.storage.reading import decode_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
_NO_MAPPING = "a config must be a mapping of keys to values, such as `trainer: {max_steps: 5}`."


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
        text = decode_text(data, lambda note: log.warning(f"{source}: {note}."))
        return text, yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, and put Windows paths and text that has `: ` in 'single quotes'."
        raise InputError(f"{source} is not valid YAML{line}: {error.problem}. {hint}") from error
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{source}: {str(error).splitlines()[0]}") from error


class _Loader(yaml.BaseLoader):
    """Refuses a key that is set twice, and a config past a limit before it is built."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.depth = self.values = 0
        self.sizes: dict[Any, int] = {}  # of the finished nodes, which are all that an alias may name
        self.keys: set[tuple[Any, str]] = set()

    def compose_node(self, parent: Any, index: Any) -> Any:
        require(parent or self.check_event(yaml.MappingStartEvent), _NO_MAPPING)
        require(self.depth <= MAX_DEPTH, f"it is nested deeper than the limit of {MAX_DEPTH} levels.")
        before, is_alias, self.depth = self.values, self.check_event(yaml.AliasEvent), self.depth + 1
        node: Any = super().compose_node(parent, index)
        require(not is_alias or node in self.sizes, "an alias contains itself.")
        self.values, self.depth = self.values + (self.sizes[node] if is_alias else 1), self.depth - 1
        self.sizes[node] = self.values - before
        require(self.values <= MAX_VALUES, f"it has more than the limit of {MAX_VALUES:,} values.")
        if parent and index is None and node.id == "scalar" and node.value != "<<":
            line = node.start_mark.line + 1
            require((parent, node.value) not in self.keys, f"`{node.value}` is set twice (line {line}); merge the two.")
            self.keys.add((parent, node.value))
        return node
