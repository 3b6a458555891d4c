"""An export in `init_from`: adapters are taken, and a whole model is sent to `pretrained`."""

import os
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.find import FOLDER
from lightning_cosmos.errors import InputError, RunError, explained, listed, log, require
from lightning_cosmos.networks import LoRA, sources
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.weight_files import (
    EXPORT_VERSION_KEY,
    EXTRA_FILE,
    LORA_FILE,
    read_weights,
    refuse_pointer,
)

_OF_A_MODEL_FOLDER = {"config.json", "model_index.json", "transformer", "model.pt"}


def adapter_file(init_from: str) -> str | None:
    """None if it may be a checkpoint or a run."""
    if (place := storage.normalize(init_from)).endswith(".safetensors"):
        return place
    with explained(RunError, f"Cannot read {storage.redact(place)}", "Check the address and the credentials."):
        if storage.is_local(place) and os.path.isfile(place):
            refuse_pointer(Path(place))
        names = storage.list_names(place)
    if any(name == FOLDER or name.startswith("iter_") for name in names):
        return None
    if LORA_FILE in names:
        return storage.join(place, LORA_FILE)
    require(_OF_A_MODEL_FOLDER.isdisjoint(names), _whole_model(place))
    return None


def _whole_model(place: str) -> str:
    return f"{storage.redact(place)} is a model's weights, not a run or its checkpoint. Give it in --model.pretrained."


def read_adapters(file: str, own: Mapping[str, Tensor], lora: LoRA | None, base: str | None) -> dict[str, Tensor]:
    """A `lora` export and its extra file, as entries of `own`. `base` is the fingerprint of the weights in there."""
    tensors, notes = read_weights(sources.locate(file))
    shown, adapters = storage.redact(file), {k.replace("transformer.", "net.", 1): t for k, t in tensors.items()}
    require(all(".lora_" in name or name.endswith(".alpha") for name in tensors), _whole_model(file))
    require(
        EXPORT_VERSION_KEY in notes,
        f"{shown} holds another program's LoRA adapters, and only those of `cosmos export` are read. Merge them into "
        "their base with that program, and give the result in --model.pretrained.",
    )
    ranks = {len(tensor) for name, tensor in adapters.items() if name.endswith(".lora_A.weight")}
    if lora is None or ranks != {lora.rank}:
        raise InputError(f"{shown} holds LoRA adapters. To train them on, set --model.lora.rank {min(ranks)}.")
    named = f", {notes['base_model']}" if notes.get("base_model") else ""
    require(
        notes.get("base_fingerprint", base) == base and (base or not named),
        f"{shown} holds adapters for other weights than the model's. Set --model.pretrained to their base{named}.",
    )
    if "base_fingerprint" not in notes:
        log.warning(
            f"{shown} has no fingerprint of its base model{named}. Make sure that this model has those weights."
        )
    weights = {name: t.float() / lora.scale if ".lora_B." in name else t for name, t in adapters.items()}
    if storage.exists(extra := f"{file}.{EXTRA_FILE}"):
        weights |= read_weights(sources.locate(extra))[0]
    else:
        require(
            "extra" not in notes, f"{shown} needs {storage.redact(extra)}, which was exported with it. Copy it too."
        )
    misfits = [name for name in weights if name not in own or own[name].shape != weights[name].shape]
    misfits += [name for name in own if is_adapter(name) and name not in weights]
    require(not misfits, f"{shown} and this model differ in {listed(misfits, 1)}. Use its network and lora.targets.")
    return weights
