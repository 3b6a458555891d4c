"""jsonargparse's complaints, cut down to the cause and the nearest valid name."""

import inspect
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import lightning.pytorch as pl
import torch.optim

from lightning_cosmos import callbacks, data, diffusion, loggers, modules, networks, parallel
from lightning_cosmos.runs.configs import shipped_configs

COMMON_OPTIONS = {
    "trainer.default_root_dir": "the run folder: a path or s3://bucket/name",
    "trainer.max_steps": "optimizer steps to train for",
    "trainer.log_every_n_steps": "steps between rows of metrics",
    "trainer.devices": "GPUs on each machine; add --config ddp or --config fsdp",
    "trainer.accumulate_grad_batches": "micro-batches of one step",
    "data.root": "a folder of clips, images and captions, or of robot episodes",
    "data.cache": "a folder of latents that `cosmos prepare` fills",
    "data.batch_size": "samples of one micro-batch on one device",
    "data.num_frames": "frames of a clip",
    "data.height": "in pixels",
    "data.width": "in pixels",
    "model.pretrained": "released weights: a folder, a .pt file or a Hugging Face id",
    "model.lora.rank": "train adapters of this rank only",
    "model.optimizer.lr": "the learning rate",
    "model.activation_checkpointing": "true or selective: less memory, more time",
    "checkpoint.every_n": "steps between checkpoints",
    "checkpoint.keep": "how many to keep",
    "validation.every_n": "steps between validations",
}
_OURS = (callbacks, data, diffusion, loggers, modules, networks, parallel)
_UNKNOWN = re.compile(r"'([^']+)' is not (?:expected|accepted)|not accept [\w ]+ '([^']+)'|nrecognized \w+: ([^\s=]+)")
# Not a module that is there, and lacks one of its own imports.
_NO_CLASS = re.compile(r"path string: (\S+)|class_path '((\S+)\.\S+)':\s+(?:No module named '\3'|module '\3' has no)")
_NOISE = re.compile(r"Parser key|Does not validate|Subtypes|Errors|Given value|Problem|Type |.*NoneType|.*path but")
_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_SYNONYMS = {"learning_rate": "lr", "steps": "max_steps", "epochs": "max_epochs", "output_dir": "default_root_dir"}


def explain(message: str, options: Iterable[str]) -> str:
    """`options` are the dotted names that the parser knows without looking inside injected classes."""
    message = message.replace("init_args.", "")
    option = ".".join(dict.fromkeys(re.findall(r'Parser key "(?!config")([^"]+)"', message)))
    if match := _UNKNOWN.search(message):
        if (word := match[3]) and not word.startswith("-"):
            is_config = word in shipped_configs() or word.endswith((".yaml", ".yml"))
            hint = f"Did you mean --config {word}?" if is_config else "Put text that has spaces in quotes."
            return f"{word} belongs to no option. {hint}"
        return _unknown_option(f"{option}.{match[1] or match[2] or word}".lstrip(".-"), [*COMMON_OPTIONS, *options])
    if choices := re.findall(r"Expected a typing\.Literal\[(.*?)\]", message):
        reason = "choose from " + ", ".join(choices).replace("'", "")
    elif types := [name for kind, name in _TYPE_NAMES.items() if f"Expected a <class '{kind}'>" in message]:
        reason = f"expected {' or '.join(types)}"
    elif match := _NO_CLASS.search(message):
        return _unknown_class(option, match[1] or match[2])
    elif match := re.search(r"Unable to load config '(.*)'", message):
        return f"{option} takes keys and values, not {match[1][:80]!r}. In YAML, put a space after each colon."
    else:
        lines = dict.fromkeys(re.sub(r"\.? Got value:.*", "", line.strip(" -")) for line in message.splitlines())
        reason = "; ".join([line for line in lines if line and not _NOISE.match(line)][:2] or list(lines)[:1])[:400]
    given = re.search(r"(?:Given|Got) value: (.*?)(?:\. Got value.*)?$", message, re.MULTILINE)
    return f"{option}{': ' if option else ''}{reason}" + (f" (got {given[1][:80]})" if given else "")


def _unknown_option(key: str, options: list[str]) -> str:
    (group, _, last), options = key.rpartition("."), [option.replace("init_args.", "") for option in options]
    ours = [getattr(package, name) for package in _OURS for name in package.__all__]
    beside = [f"{group}.{name}" for kind in (torch.optim.AdamW, *ours) for name in inspect.signature(kind).parameters]
    known = {*options, *(beside if group.partition(".")[0] == "model" else ())} - {key}
    elsewhere = [option for option in options if option.endswith(f".{_SYNONYMS.get(last, last)}") and option != key]
    nearest = get_close_matches(key, known, 1, cutoff=0.88) or elsewhere or get_close_matches(key, known, 1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`cosmos fit --help` lists the options."
    return f"There is no option {key}. {hint}"


def _unknown_class(option: str, name: str) -> str:
    if name.lower() in ("true", "false", "none", "off"):
        return f"{option} cannot be {name}. Turn it off with null, or on by setting one of its options."
    packages: Any = (pl.callbacks, pl.loggers, torch.optim, torch.optim.lr_scheduler, *_OURS)
    names = {known.lower(): known for package in packages for known in package.__all__ if known[0].isupper()}
    nearest = get_close_matches(name.rpartition(".")[2].lower(), names, 1, cutoff=0.75)
    other = "A folder goes in --data.root." if option == "data" else "Give an import path, such as my_module.MyClass."
    return f"{option}: there is no class {name}. " + (f"Did you mean {names[nearest[0]]}?" if nearest else other)
