"""Turning what was typed, or given to `build`, into what the parser takes."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.find import FOLDER
from lightning_cosmos.errors import InputError, explained, log, require
from lightning_cosmos.networks import Network
from lightning_cosmos.runs.configs import read_config
from lightning_cosmos.runs.folder import CONFIG_FILE, flatten
from lightning_cosmos.storage.recipes import NotDescribable, describe

_SETTING_OF_A_PART = re.compile(r"--model\.(objective|tokenizer|text_encoder|lora)\.(\w+)=null")


def with_checked_configs(args: Sequence[str]) -> list[str]:
    """Each `--config` replaced by its text, which is read once, from anywhere, and has passed our checks."""
    result: list[str] = []
    typed: list[str] = []
    pending = iter(args)
    for argument in pending:
        flag, equals, value = argument.partition("=")
        if flag not in ("--config", "-c"):
            result.append("--ema=null" if argument == "--no-ema" else argument)  # as `sample` and `export` spell it
            typed += [flag] if flag.startswith("--") else []
            continue
        source = value if equals else next(pending, "")
        require(source, "--config needs a file or a name; `cosmos --help` lists the names.")
        text, config = read_config(source)
        if config is None or any(word.partition("=")[0].endswith(".help") for word in args):  # help would print it
            continue
        require(config.get("trainer") not in ("", "null"), f"`trainer:` is empty in {source}. Remove that line.")
        with explained(InputError, f"This locale cannot hold the text of {source}", "Set PYTHONUTF8=1.", UnicodeError):
            os.fsencode(text)  # the parser first tries it as a path
        result.append(f"--config={text}\n#")  # without the comment, a lone `ema:` is taken for a path
        values = flatten(config)
        if lost := [option for option in typed if option[2:] in values]:
            log.warning(f"--config {source} overrides {', '.join(lost)}. Put options after the configs.")
        if storage.name(source) == CONFIG_FILE and storage.list_names(storage.join(storage.parent(source), FOLDER)):
            result += _of_the_run_in(storage.parent(source), values)
    return result


def with_nulls_kept(args: Sequence[str]) -> list[str]:
    """Two classes deep, jsonargparse turns `null` into the text None. Inside a mapping it arrives."""
    result: list[str] = []
    for argument in args:
        is_value = argument == "null" and bool(result)
        option = f"{result[-1]}=null" if is_value else argument
        if match := _SETTING_OF_A_PART.fullmatch(option.replace("init_args.", "")):
            result[len(result) - is_value :] = [f"--model.{match[1]}={json.dumps({match[2]: None})}"]
        else:
            result.append(argument)
    return result


def _of_the_run_in(run: str, stored: Mapping[str, Any]) -> list[str]:
    """A run's own config means that run and its data, from any directory, and even if they were moved."""
    options = [f"--trainer.default_root_dir={run}"]
    if (started_in := start_folder(run, stored)) is None:
        return options
    for key in ("data.root", "data.val_root", "data.cache"):
        path = stored.get(key, "null")
        if (
            isinstance(path, str)
            and path != "null"
            and not os.path.exists(path)
            and os.path.exists(found := f"{started_in}/{path}")
        ):
            options.append(f"--{key}={os.path.normpath(found)}")
    return options


def start_folder(run: str, stored: Mapping[str, Any]) -> str | None:
    """What the relative paths in a run's config start from, if the run's own path tells it."""
    named = f"/{os.path.normpath(stored.get('trainer.default_root_dir', '.'))}"
    return run.removesuffix(named) if storage.is_local(run) and run.endswith(named) else None


def as_option(key: str, value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, Network):
            log.warning(f"{key} is built anew from its arguments, without its weights. Those go in model.pretrained.")
        return item.tolist() if isinstance(item, np.generic | np.ndarray) else describe(item)

    try:
        if isinstance(value, type) and not key.endswith("class_path"):  # a bare path could be taken for a name
            value = {"class_path": value}
        value = describe(value) if isinstance(value, type | os.PathLike) else value
        return f"--{key}={value if isinstance(value, str | timedelta) else json.dumps(value, default=plain)}"
    except NotDescribable:
        raise InputError(
            f"{key}: a config cannot record {repr(value)[:80]}. Give plain values, or an object as "
            '{"class_path": its class, "init_args": {...}}. The class cannot be defined inside a function.'
        ) from None
