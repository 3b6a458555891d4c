"""Starting a network that has more than its released files hold, at the outputs of those files."""

import torch
from torch import Tensor, nn

from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.network import Pretrained
from lightning_cosmos.networks.predict.layers import Block
from lightning_cosmos.parallel import sharding

INPUT_WEIGHT = "patch_embed.proj.weight"


def widen(base: Pretrained, columns: int, after: int) -> Pretrained:
    """Zero weights for input channels that the files lack, between the latents' columns and the masks'."""
    weight = base.weights.get(INPUT_WEIGHT)
    if weight is None or weight.ndim != 2 or weight.shape[1] >= columns:
        return base
    zeros = weight.new_zeros(len(weight), columns - weight.shape[1])
    wider = torch.cat([weight[:, :after], zeros, weight[:, after:]], dim=1)
    return base._replace(weights={**base.weights, INPUT_WEIGHT: wider}, widened=[INPUT_WEIGHT])


def silence_new_parts(module: nn.Module, names: list[str], prefix: str = "") -> None:
    """A new part is a submodule that has only new weights. Zeroing all of its layers would stop it from learning."""
    gates = [p for name, p in module.named_parameters(recurse=False) if prefix + name in names and p.ndim < 2]
    for child_name, child in module.named_children():
        path, is_container = f"{prefix}{child_name}.", isinstance(child, nn.ModuleList | nn.ModuleDict | Block)
        weights = {name: p for name, p in child.named_parameters() if not is_adapter(path + name)}
        if is_container or any(path + name not in names for name in weights):
            silence_new_parts(child, names, path)
            continue
        layers = [name.rpartition(".")[0] for name, p in weights.items() if p.ndim > 1]
        # Behind a gate or a layer that its author has zeroed, a second zero would leave neither a gradient.
        if layers and not any(map(_is_zero, gates + [p for name, p in weights.items() if not name.endswith("bias")])):
            for parameter in child.get_submodule(layers[-1]).parameters(recurse=False):
                sharding.local(parameter).zero_()


def _is_zero(tensor: Tensor) -> bool:
    return not (tensor.full_tensor() if sharding.is_dtensor(tensor) else tensor).any()  # type: ignore[attr-defined]
