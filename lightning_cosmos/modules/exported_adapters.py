"""A LoRA file in `init_from`: its adapters are taken, and a whole model is sent to `pretrained`."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.find import FOLDER
from lightning_cosmos.errors import RunError, explained, listed, log, require
from lightning_cosmos.networks import LoRA, Projection, sources
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.lora_files import PEFT_FILE, LoRAFile, read_lora
from lightning_cosmos.networks.weight_changes import WeightChanges
from lightning_cosmos.networks.weight_files import LORA_FILE, refuse_pointer
from lightning_cosmos.parallel import sharding

OF_A_MODEL_FOLDER = {"config.json", "model_index.json", "modular_model_index.json", "transformer", "model.pt"}


def adapter_file(init_from: str) -> str | None:
    """None if it may be a checkpoint or a run."""
    if (source := os.fspath(init_from)).partition("@")[0].endswith(".safetensors") and sources.is_hub_id(source):
        return source
    if (place := storage.normalize(init_from)).endswith(".safetensors"):
        return place
    if holds_a_run(names := names_in(place)):
        return None
    if name := next((name for name in (LORA_FILE, PEFT_FILE) if name in names), None):
        return storage.join(place, name)
    require(
        OF_A_MODEL_FOLDER.isdisjoint(names),
        f"{storage.redact(place)} is a model's weights, not a run or its checkpoint. Give it in --model.pretrained.",
    )
    return None


def names_in(place: str) -> list[str]:
    place = storage.normalize(place)
    with explained(RunError, f"Cannot read {storage.redact(place)}", "Check the address and the credentials."):
        if storage.is_local(place) and os.path.isfile(place):
            refuse_pointer(Path(place))
        return storage.list_names(place)


def holds_a_run(names: Collection[str]) -> bool:
    return any(name == FOLDER or name.startswith("iter_") for name in names)


def without_adapters(net: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in net.state_dict().items() if not is_adapter(name)}


def start_from(source: str, net: nn.Module, own: Mapping[str, Tensor], lora: LoRA | None, base: str | None) -> set[str]:
    """Make `net` compute what its base, of fingerprint `base`, does with this file. `own` is the module's state dict.

    Returns the names in `own` that no longer have the base's values.
    """
    file = read_lora(source, weights := without_adapters(net))
    _check_base(file, base)
    misfits = [name for name, tensor in file.outside.items() if name not in own or own[name].shape != tensor.shape]
    require(not misfits, f"{file.name} and this model differ in {listed(misfits, 1)}. Use its module's class.")
    taken = _trainable(file, net, lora) if lora else {}
    rest = WeightChanges({k: v for k, v in file.changes.factors.items() if k not in taken}, file.changes.differences)
    sharding.fill(own, file.outside)
    sharding.fill(weights, file.wholes)
    rest.add_to(weights)
    for name, layer in taken.items():
        _fill_adapter(layer, *file.changes.factors[name])
    if lora and (frozen := [name for name in rest.names() if not net.get_parameter(name).requires_grad]):
        log.info(
            f"No adapter here can take what {file.name} has for {listed(frozen, 2)}. It is merged into those weights, "
            "which checkpoints then hold. They train only if --model.lora.also_train names them."
        )
    return {f"net.{name}" for name in (*file.wholes, *rest.names())}


def _check_base(file: LoRAFile, base: str | None) -> None:
    named = f", {file.notes['base_model']}" if file.notes.get("base_model") else ""
    require(
        file.notes.get("base_fingerprint", base) == base and (base or not named),
        f"{file.name} holds adapters for other weights than the model's. Set --model.pretrained to their base{named}.",
    )
    if "base_fingerprint" not in file.notes:
        log.warning(
            f"{file.name} has no fingerprint of its base model{named}. Make sure that this model has those weights."
        )


def _trainable(file: LoRAFile, net: nn.Module, lora: LoRA) -> dict[str, Projection]:
    """The layers whose adapters can take the file's. Merging most of a file would make checkpoints of a whole model."""
    ranks = {name: len(down) for name, (down, _) in file.changes.factors.items()}
    layers = {f"{name}.weight": layer for name, layer in net.named_modules() if isinstance(layer, Projection)}
    adapted = [name for name in ranks if name in layers and layers[name].lora_A is not None]
    lacking = [
        name for name in ranks if name in layers and name not in adapted and not layers[name].weight.requires_grad
    ]
    require(
        len(lacking) <= len(adapted),
        f"{file.name} also adapts {listed(lacking, 2)}. Add those layers to --model.lora.targets.",
    )
    taken = {name: layers[name] for name in adapted if ranks[name] <= lora.rank}
    highest = max((ranks[name] for name in adapted), default=0)
    require(
        2 * len(taken) >= len(adapted),
        f"{file.name} holds larger adapters than this model's. To train them on, set --model.lora.rank {highest}.",
    )
    return taken


def _fill_adapter(layer: Projection, down: Tensor, up: Tensor) -> None:
    """Any further ranks keep their random A and have a zero B, so that they start without effect and can learn."""
    assert layer.lora_A is not None and layer.lora_B is not None
    A, spare = layer.lora_A.weight, len(layer.lora_A.weight) - len(down)
    is_spare = F.pad(down.new_zeros(down.shape), (0, 0, 0, spare), value=1.0)
    kept, given = (sharding.local_part(each, A).to(A.device) for each in (is_spare, F.pad(down, (0, 0, 0, spare))))
    sharding.local(A).mul_(kept).add_(given)
    sharding.fill({"B": layer.lora_B.weight}, {"B": F.pad(up / layer.lora_scale, (0, spare))})
