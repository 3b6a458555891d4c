"""A trained `DiffusionModule` from any checkpoint: whole or sharded, local or remote."""

import os
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.cli import instantiate_module

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import EMA_KEY, VERSION_KEY
from lightning_cosmos.checkpoints.io import open_weights
from lightning_cosmos.errors import InputError, explained, listed, log, require
from lightning_cosmos.modules.actions.module import ActionModule
from lightning_cosmos.modules.base import CLASS_KEY, UNDESCRIBED_KEY
from lightning_cosmos.modules.diffusion import DiffusionModule
from lightning_cosmos.modules.exported_adapters import OF_A_MODEL_FOLDER, holds_a_run, names_in
from lightning_cosmos.modules.policy.description import POLICY_KEY
from lightning_cosmos.modules.policy.files import open_policy
from lightning_cosmos.modules.policy.module import PolicyModule
from lightning_cosmos.modules.released import released_module
from lightning_cosmos.modules.start_weights import BASE_KEY, EXPORT_KEY, SOURCE_KEY
from lightning_cosmos.networks import sources
from lightning_cosmos.networks.lora import holds_only_adapters
from lightning_cosmos.networks.lora_files import PEFT_FILE
from lightning_cosmos.networks.weight_files import LORA_FILE, read_weights
from lightning_cosmos.parallel import sharding
from lightning_cosmos.runs.folder import flatten
from lightning_cosmos.storage.recipes import argument_names, class_path

TRAINING_ONLY = ("optimizer", "scheduler", "compile", "activation_checkpointing")
_NOT_OURS = "This checkpoint does not describe a DiffusionModule's network. Use your class's load_from_checkpoint."
_DECISIVE = ("net", "objective", "tokenizer", "text_encoder", "lora")  # a default in their place gives other clips


def load_module(
    run: storage.Location, *, ema: bool = True, pretrained: storage.Location | None = None, **arguments: Any
) -> DiffusionModule:
    """The module of a checkpoint, or of a run's newest, or of a released model, ready to `generate`.

    Args:
        run: A run folder or a checkpoint; or a model's folder, file or Hugging Face id.
        ema: Use the EMA weights, if it has them.
        pretrained: Where the base model and its encoders are now, if they have moved.
        arguments: Replace the module's stored arguments, or give those that could not be stored.
    """
    if is_a_model(run):
        return model_from(run, ema, pretrained, **arguments)
    return module_from(open_weights(run), ema, pretrained, **arguments)


def model_from(source: storage.Location, ema: bool, pipeline: storage.Location | None, **given: Any) -> Any:
    if (files := open_policy(os.fspath(source))) and files.mode:
        from lightning_cosmos.runs.policy_exports import module_from_files  # it builds on this file

        require(given.pop("model", None) is None, "This export knows what model it is. Leave --model out.")
        return module_from_files(os.fspath(source), files, pipeline, given)
    return released_module(source, pipeline=pipeline, **{"pretrained_ema": None if ema else False, **given})


def is_a_model(place: storage.Location) -> bool:
    """Whether it holds a model's weights, as `pretrained` takes them, and not a run or one of its checkpoints."""
    source = os.fspath(place)
    is_on_the_hub = sources.is_hub_id(source) and not source.startswith("runs/") and not source.endswith(".ckpt")
    if not source.partition("@")[0].endswith(sources.WEIGHT_FILES):
        names = [] if is_on_the_hub else names_in(source)
        require(holds_a_run(names) or {LORA_FILE, PEFT_FILE}.isdisjoint(names), _only_adapters(source))
        return is_on_the_hub or (not holds_a_run(names) and not OF_A_MODEL_FOLDER.isdisjoint(names))
    if not is_on_the_hub and holds_a_run(names_in(source)):
        return False
    state, _ = read_weights(sources.locate(source))
    keys = list(map(str, state)) if isinstance(state, dict) else []
    require(not keys or not holds_only_adapters(keys), _only_adapters(source))
    return VERSION_KEY not in keys  # a checkpoint may have any name


def _only_adapters(source: str) -> str:
    return f"{storage.redact(source)} holds only LoRA adapters. Give their base model in its place, and this in --lora."


def module_from(checkpoint: dict[str, Any], ema: bool, pretrained: storage.Location | None, **given: Any) -> Any:
    stored = {k: v for k, v in checkpoint.get("hyper_parameters", {}).items() if not k.startswith("_")}
    arguments = {name: value for name, value in stored.items() if name not in (*TRAINING_ONLY, *given)}
    lost = checkpoint[UNDESCRIBED_KEY] = [n for n in checkpoint.get(UNDESCRIBED_KEY, ()) if n not in TRAINING_ONLY]
    _require_given(lost, given)
    kind = stored_class(checkpoint.get(CLASS_KEY), usual_class(checkpoint))
    # A subclass that makes its own network can be rebuilt only if its arguments were recorded, as 0.1 did not.
    recorded = "net" in arguments | given or (EXPORT_KEY in checkpoint and checkpoint[CLASS_KEY])
    require(issubclass(kind, DiffusionModule) and recorded, _NOT_OURS)
    if "pretrained" in arguments:
        arguments["pretrained"] = base_source(checkpoint, pretrained)
    move_encoders(arguments, checkpoint, pretrained)
    module = rebuilt(kind, arguments, lost, given, is_stand_in=not checkpoint.get(CLASS_KEY))
    module.on_load_checkpoint(checkpoint)
    own, weights = module.state_dict(), trained_weights(checkpoint, ema)
    misfits = sorted(own.keys() ^ weights.keys()) or [name for name in own if own[name].shape != weights[name].shape]
    require(not misfits, f"{kind.__name__} and the checkpoint differ in {listed(misfits)}. Use the trained class.")
    sharding.fill(own, weights)
    return module.eval()


def usual_class(checkpoint: dict[str, Any]) -> type:
    if POLICY_KEY not in checkpoint:
        return DiffusionModule
    return ActionModule if checkpoint[POLICY_KEY].get("mode") else PolicyModule


def stored_class(path: str | None, stand_in: type) -> Any:
    return _imported(path) if path else stand_in


def move_encoders(arguments: dict[str, Any], checkpoint: dict[str, Any], pretrained: storage.Location | None) -> None:
    for name in ("tokenizer", "text_encoder") if pretrained else ():
        settings = (arguments.get(name) or {}).get("init_args", {})
        if settings.get("source") and _has_moved(settings["source"], checkpoint.get(SOURCE_KEY)):
            settings["source"] = os.fspath(pretrained or "")
        for part in ("adapter", "vocabularies"):  # Anima's
            if isinstance(settings.get(part), str) and _has_moved(settings[part]):
                settings[part] = os.fspath(pretrained or "")


def rebuilt(kind: Any, arguments: dict[str, Any], lost: Sequence[str], given: dict[str, Any], is_stand_in: bool) -> Any:
    """From stored arguments and the user's, with its start weights."""
    _require_given(lost, given)
    arguments = {name: value for name, value in arguments.items() if name not in given}
    if is_stand_in:
        log.warning(f"the module's class was defined inside a function, so this is a {kind.__name__} without its code.")
        arguments = {name: value for name, value in arguments.items() if name in argument_names(kind)}
    for part in arguments.values():
        if isinstance(part, dict) and "class_path" in part:
            _imported(part["class_path"])
    if (net := arguments.get("net")) and net["class_path"].startswith("lightning_cosmos."):
        net["init_args"]["meta_init"] = True
    with explained(InputError, f"Cannot rebuild {kind.__name__}", "Pass what it needs: load_module(RUN, NAME=...)."):
        module: DiffusionModule = instantiate_module(kind, {"_class_path": class_path(kind), **arguments, **given})
    stored = flatten(arguments)
    for name, value in flatten(module.made_with).items():
        if isinstance(stored.get(name), str) and not isinstance(value, str | type(...)):
            log.warning(f"{name} was {stored[name]!r} and is read as {value!r}. Annotate that argument with `str`.")
    module.configure_model()
    return module


def _require_given(lost: Sequence[str], given: dict[str, Any]) -> None:
    for name in set(lost).intersection(_DECISIVE).difference(given):
        raise InputError(f"This checkpoint could not record its `{name}`. Pass it again: load_module(RUN, {name}=...).")


def trained_weights(checkpoint: dict[str, Any], ema: bool) -> dict[str, Any]:
    if ema and EMA_KEY not in checkpoint:
        log.info("This checkpoint has no EMA weights, so the plain ones are used.")
    return {**checkpoint["state_dict"], **(checkpoint.get(EMA_KEY, {}) if ema else {})}


def base_source(checkpoint: dict[str, Any], moved_to: storage.Location | None) -> str | None:
    """Where the weights are that a LoRA checkpoint leaves out."""
    if BASE_KEY not in checkpoint:
        return None
    base = os.fspath(moved_to or checkpoint[BASE_KEY]["source"])
    require(moved_to or not _has_moved(base), f"The adapters' base, {base}, is gone. Give its place: --pretrained PATH")
    return base


def usable_device(name: str) -> torch.device:
    usable = "cpu or cuda" if torch.cuda.is_available() else "cpu"
    with explained(InputError, f"There is no device {name} here", f"Use --device {usable}."):
        return torch.empty(0, device=name).device


def _has_moved(source: str, moved: str | None = None) -> bool:
    """An encoder goes where the base goes if it came from there, or if its own folder is gone."""
    return source == moved or (os.path.isabs(source) and not os.path.exists(source))


def _imported(path: str) -> type:
    remedy = "Call load_module where it is defined, such as in its notebook. `cosmos export` works without it."
    with explained(InputError, f"This run needs the class {path}, which is not here", remedy):
        return pkgutil.resolve_name(path)
