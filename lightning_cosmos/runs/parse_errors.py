"""jsonargparse's complaints, cut down to the cause and the nearest valid name."""

import difflib
import inspect
import re
from collections.abc import Iterable

import lightning.pytorch.callbacks
import lightning.pytorch.loggers
import torch.optim

from lightning_cosmos import callbacks, data, diffusion, loggers, modules, networks, parallel
from lightning_cosmos.runs.configs import shipped_configs

COMMON_OPTIONS = {
    "trainer.default_root_dir": "the run folder: a path or s3://bucket/name",
    "trainer.max_steps": "optimizer steps to train for",
    "trainer.log_every_n_steps": "steps between rows of metrics",
    "trainer.devices": "GPUs on each machine; add --config ddp or --config fsdp",
    "trainer.accumulate_grad_batches": "micro-batches of one step",
    "data.root": "a folder of clips, images and captions",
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
_OUR_PACKAGES = (callbacks, data, diffusion, loggers, modules, networks, parallel)
_THEIR_PACKAGES = (lightning.pytorch.callbacks, lightning.pytorch.loggers, torch.optim, torch.optim.lr_scheduler)

_UNKNOWN = re.compile(
    r"(?:Key|Option|option|key) '(?P<a>[^']+)' is not (?:expected|accepted)"
    r"|does not accept (?:nested key|option) '(?P<b>[^']+)'"
    r"|[Uu]nrecognized (?:arguments|option): (?P<c>[^\s=]+)"
)
_NO_CLASS = re.compile(
    r"dot import path string: (?P<bare>\S+)"
    # Not a module that is there, and lacks one of its own imports.
    r"|class_path '(?P<path>(?P<module>[^']+)\.[^']+)':\s+(?:No module named '(?P=module)'|module '[^']+' has no)"
)
_PLAIN_TYPE = re.compile(r"Expected a <class '(int|float|bool|str)'>")
_NOISE: tuple[str, ...] = ("Parser key", "Does not validate", "Subtypes", "Errors", "Given value", "Problem with")
_NOISE += ("Expected a <class 'NoneType'>", "Expected a path but", "Type ")
_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}
_SYNONYMS = {"learning_rate": "lr", "steps": "max_steps", "epochs": "max_epochs", "output_dir": "default_root_dir"}


def explain(message: str, options: Iterable[str]) -> str:
    """`options` are the dotted names that the parser knows without looking inside injected classes."""
    path = [
        key.replace("init_args.", "") for key in dict.fromkeys(re.findall(r'Parser key "(?!config")([^"]+)"', message))
    ]
    option = ".".join(path)
    if match := _UNKNOWN.search(message):
        name = (match["a"] or match["b"] or match["c"]).replace("init_args.", "")
        if match["c"] and not name.startswith("-"):
            hint = f"Did you mean --config {name}?" if _is_config(name) else "Put text that has spaces in quotes."
            return f"{name} belongs to no option. {hint}"
        known = [*COMMON_OPTIONS, *(known.replace("init_args.", "") for known in options)]
        return _unknown_option(".".join([*path, name.lstrip("-")]), known)
    if (match := _NO_CLASS.search(message)) and not _PLAIN_TYPE.search(message):
        return _unknown_class(option, match["bare"] or match["path"])
    if match := re.search(r"Unable to load config '(.*)'", message):
        return f"{option} takes keys and values, not {match[1][:80]!r}. In YAML, put a space after each colon."
    given = re.search(r"(?:Given|Got) value: (.*?)(?:\. Got value.*)?$", message, re.MULTILINE)
    value = f" (got {given[1][:80]})" if given else ""
    return f"{option}{': ' if option else ''}{_reason(message)}{value}"


def _is_config(name: str) -> bool:
    return name in shipped_configs() or name.endswith((".yaml", ".yml"))


def _classes(packages: Iterable[object]) -> dict[str, type]:
    found = {name: getattr(package, name) for package in packages for name in package.__all__}  # type: ignore[attr-defined]
    return {name: kind for name, kind in found.items() if isinstance(kind, type)}


def _unknown_option(key: str, options: list[str]) -> str:
    kinds = [torch.optim.AdamW, *_classes(_OUR_PACKAGES).values()]
    words = {name for kind in kinds for name in inspect.signature(kind).parameters}
    words |= {part for option in options for part in option.split(".")}
    parts = key.split(".")
    if wrong := next((part for part in parts if part not in words), None):
        choices = {option.partition(".")[0] for option in options} if wrong == parts[0] and parts[1:] else words
        found = [_SYNONYMS[wrong]] if wrong in _SYNONYMS else difflib.get_close_matches(wrong, choices, 1)
        parts = [word if part == wrong else part for word in found for part in parts]
    nearest = ".".join(parts)
    if parts and nearest not in options and (wrong is None or len(parts) == 1):  # a real name in the wrong place
        nearest = next((option for option in options if option.endswith(f".{parts[-1]}")), "")
    hint = f"Did you mean {nearest}?" if nearest else "`cosmos fit --help` lists the options."
    return f"There is no option {key}. {hint}"


def _unknown_class(option: str, name: str) -> str:
    if name.lower() in ("true", "false", "none", "off"):
        return f"{option} cannot be {name}. Turn it off with null, or on by setting one of its options."
    names = {known.lower(): known for known in _classes([*_THEIR_PACKAGES, *_OUR_PACKAGES])}
    nearest = difflib.get_close_matches(name.rpartition(".")[2].lower(), names, 1, cutoff=0.75)
    hint = f"Did you mean {names[nearest[0]]}?" if nearest else "Give an import path, such as my_module.MyClass."
    if option == "data" and not nearest:
        hint = "A folder goes in --data.root."
    return f"{option}: there is no class {name}. {hint}"


def _reason(message: str) -> str:
    lines = [re.sub(r"\.? Got value:.*", "", line.strip(" -")) for line in message.splitlines() if line.strip()]
    reasons = list(dict.fromkeys(line for line in lines if not line.startswith(_NOISE))) or lines[:1]
    if choices := re.findall(r"Expected a typing\.Literal\[(.*)\]", "\n".join(reasons)):
        return "choose from " + ", ".join(choices).replace("'", "")
    if types := [_TYPE_NAMES[kind] for kind in _PLAIN_TYPE.findall(" ".join(reasons))]:
        return f"expected {' or '.join(types)}"
    return re.sub(r"<class '(.*?)'>", r"\1", "; ".join(reasons[:2]))[:400]
