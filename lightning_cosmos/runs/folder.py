"""A run folder under the command line: its config, and whether it resumes."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.find import UNKNOWN_RUN
from lightning_cosmos.errors import InputError, RunError, explained, log

CONFIG_FILE = "config.yaml"
HELD_OUT_FILE = "held_out.txt"
STORE_SECONDS = 30.0

# What a checkpoint has settled. A change of one of these could not take effect, so it is refused.
_OF_THE_MODEL = ("class_path", "net", "lora", "pretrained", "pretrained_ema", "init_from", "init_from_ema")
_SETTLED = ["seed_everything", "ckpt_path", "data.seed", "data.class_path"]
_SETTLED += [f"model.{name}" for name in (*_OF_THE_MODEL, "optimizer.class_path", "optimizer.amsgrad")]
_ADDED = {
    "model.objective.prediction": "velocity",
    "model.tokenizer.memory_gib": 6.0,
    "trainer.strategy.context_size": 1,
}  # defaults that 0.1 did not store


def stored_config(folder: str) -> dict[str, Any] | None:
    with explained(RunError, f"Cannot read {storage.redact(folder)}", UNKNOWN_RUN):
        try:
            data = storage.within(STORE_SECONDS, lambda: storage.read_bytes(storage.join(folder, CONFIG_FILE)))
        except (FileNotFoundError, NotADirectoryError):
            return None
    with suppress(yaml.YAMLError):
        if isinstance(config := yaml.safe_load(data), dict):
            return config
    raise InputError(f"{folder}/{CONFIG_FILE} is no config. Restore or delete it, or choose another run folder.")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Values by the name of their command-line option."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, prefix if key == "init_args" else f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def changes(earlier: Mapping[str, Any], present: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    before, now = flatten(earlier), flatten(present)
    before |= {key: False for key in now if key not in before and now[key] is False}  # a later release's switch
    before |= {key: value for key, value in _ADDED.items() if key in now and key not in before}
    return {key: (before.get(key), now.get(key)) for key in {**before, **now} if before.get(key) != now.get(key)}


def refuse_settled(earlier: Mapping[str, Any], present: Mapping[str, Any], folder: str) -> None:
    known, has_lora = flatten(earlier), any(key.startswith("model.lora.") for key in flatten(present))
    for key, (before, now) in changes(earlier, present).items():
        harmless = (
            key == "model.net.meta_init"
            or (key not in known and f"{key.rpartition('.')[0]}.class_path" in known)  # a later release added it
            or (key == "model.optimizer.class_path" and {before, now} == {None, "torch.optim.AdamW"})  # the default
            or (key == "model.optimizer.amsgrad" and not before and not now)
            or (key in ("ckpt_path", "model.init_from") and now is None)
            or (key == "model.pretrained" and has_lora)  # it may have moved; its fingerprint is checked on loading
        )
        if not harmless and any(key == name or key.startswith(f"{name}.") for name in _SETTLED):
            raise InputError(
                f"--{key} was {before} and is now {now}, which cannot change when the run in {folder} resumes. Set it "
                "back, or start a new run in another --trainer.default_root_dir (--model.init_from takes its weights)."
            )


def config_bytes(config: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True).encode()


def store_config(folder: str, config: Mapping[str, Any], replaces_another: bool) -> None:
    path = storage.join(folder, CONFIG_FILE)
    kept = storage.join(folder, f"config.before-{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 1000:03d}.yaml")
    try:
        if replaces_another:
            storage.persist(lambda _: storage.copy(path, kept), 5)
        storage.persist(lambda _: storage.write_bytes(path, config_bytes(config)), 5)
    except RunError as error:
        raise RunError(f"Cannot write to {storage.redact(folder)} ({error}). Is it there, and writable?") from error


def set_aside(fallback: str) -> None:
    """Checkpoints that an earlier, since deleted run of the same name left in the fallback folder."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for name in storage.list_names(fallback):
        if name.startswith("iter_"):
            os.renames(storage.join(fallback, name), storage.join(fallback, f"before-{stamp}", name))
            log.warning(f"{name} of an earlier run with this folder is now in {fallback}/before-{stamp}.")
