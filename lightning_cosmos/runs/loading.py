"""A trained `DiffusionModule` from any checkpoint: whole or sharded, local or remote."""

import os
from typing import Any

from lightning.pytorch.cli import instantiate_module

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import EMA_KEY
from lightning_cosmos.checkpoints.io import open_weights
from lightning_cosmos.errors import log, require
from lightning_cosmos.modules.diffusion import BASE_KEY, SOURCE_KEY, DiffusionModule
from lightning_cosmos.parallel import sharding


def load_module(
    run: storage.Location, *, ema: bool = True, pretrained: storage.Location | None = None
) -> DiffusionModule:
    """The module of a checkpoint, or of a run's newest, ready to `generate`.

    Args:
        run: A run folder or a checkpoint.
        ema: Use the averaged weights, if it has them.
        pretrained: Where the base model and its encoders are now, if they have moved.
    """
    return module_from(open_weights(run), ema=ema, pretrained=os.fspath(pretrained) if pretrained else None)


def _has_moved(encoder_source: str, base_source: str | None) -> bool:
    """An encoder goes where the base goes if it came from there, or if its own folder is gone."""
    return encoder_source == base_source or (os.path.isabs(encoder_source) and not os.path.exists(encoder_source))


def module_from(checkpoint: dict[str, Any], *, ema: bool, pretrained: str | None) -> DiffusionModule:
    arguments = {k: v for k, v in checkpoint.get("hyper_parameters", {}).items() if not k.startswith("_")}
    require(
        arguments.get("net"),
        "This checkpoint does not describe a DiffusionModule's network. Use your class's load_from_checkpoint.",
    )
    if arguments["net"]["class_path"].endswith(".CosmosDiT"):
        arguments["net"]["init_args"]["meta_init"] = True
    if pretrained and BASE_KEY in checkpoint:
        arguments["pretrained"] = pretrained
    elif os.path.isabs(base := arguments.get("pretrained") or ""):
        require(os.path.exists(base), f"The base of these adapters, {base}, is gone. Give its place: --pretrained PATH")
    for name in ("tokenizer", "text_encoder") if pretrained else ():
        settings = (arguments.get(name) or {}).get("init_args", {})
        if settings.get("source") and _has_moved(settings["source"], checkpoint.get(SOURCE_KEY)):
            settings["source"] = pretrained
    kind = checkpoint.get("cosmos_module_class", "lightning_cosmos.modules.DiffusionModule")
    training_only = {"optimizer": None, "scheduler": None, "compile": False, "activation_checkpointing": False}
    arguments.update({name: value for name, value in training_only.items() if name in arguments})
    module = instantiate_module(DiffusionModule, {"_class_path": kind, **arguments})
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    if ema and EMA_KEY not in checkpoint:
        log.info("This checkpoint has no averaged weights, so the plain ones are used.")
    weights = {**checkpoint["state_dict"], **(checkpoint.get(EMA_KEY, {}) if ema else {})}
    own = module.state_dict()
    require(own.keys() == weights.keys(), f"The checkpoint does not fit: {sorted(own.keys() ^ weights.keys())[:3]}.")
    for name, target in own.items():  # one at a time: sharded tensors are put together as they are read
        target.copy_(sharding.local_part(weights[name], target))
    return module.eval()
