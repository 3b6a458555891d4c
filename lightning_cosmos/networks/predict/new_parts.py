"""Starting a network that has more than its released files hold, at the outputs of those files."""

import itertools

import torch
from torch import Tensor, nn

from lightning_cosmos.errors import require
from lightning_cosmos.networks.lora import is_adapter
from lightning_cosmos.networks.network import Pretrained
from lightning_cosmos.networks.predict.layers import Block
from lightning_cosmos.parallel import sharding

INPUT_WEIGHT = "patch_embed.proj.weight"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, Block)  # of parts that work side by side


def widen(base: Pretrained, columns: int, after: int) -> Pretrained:
    """Zero weights for input channels that the files lack, between the latents' columns and the masks'."""
    weight = base.weights.get(INPUT_WEIGHT)
    if weight is None or weight.ndim != 2 or weight.shape[1] >= columns:
        return base
    zeros = weight.new_zeros(len(weight), columns - weight.shape[1])
    wider = torch.cat([weight[:, :after], zeros, weight[:, after:]], dim=1)
    return base._replace(weights={**base.weights, INPUT_WEIGHT: wider}, widened=[INPUT_WEIGHT])


def last_layers(module: nn.Module, new: set[str], prefix: str = "") -> list[str]:
    """Those that end each submodule that has only new weights. Zeroing all its layers would stop it from learning."""
    found, parts = [], list[list[tuple[str, torch.Size]]]()
    beside = {prefix + name: p for name, p in module.named_parameters(recurse=False) if p.ndim < 2}
    for name, child in module.named_children():
        weights = {key: p for key, p in child.named_parameters(prefix + name) if not is_adapter(key)}
        if isinstance(child, _CONTAINERS) or not weights.keys() <= new:
            found += last_layers(child, new, f"{prefix}{name}.")
        elif matrices := [(key.rpartition(".")[0], p.shape) for key, p in weights.items() if p.ndim > 1]:
            parts, beside = [*parts, matrices], beside | weights
    if any(_is_zero(p) for key, p in beside.items() if key in new and not key.endswith("bias")):
        return found  # its author has zeroed a gate or a layer, and behind a second zero neither would get a gradient
    alike = isinstance(module, _CONTAINERS) and len({tuple(shape for _, shape in part) for part in parts}) == 1
    for (*_, (first, out)), ((second, into), *_) in itertools.permutations(parts, 2):
        require(
            alike or isinstance(module, Block) or into[1] not in out[:2],
            f"The new layer {first} may feed {second}, so it is unclear which to start at zero. Put a chain in one "
            "nn.Sequential, or zero the weight of each branch's last layer yourself.",
        )
    return found + [matrices[-1][0] for matrices in parts]


def _is_zero(tensor: Tensor) -> bool:
    return not (tensor.full_tensor() if sharding.is_dtensor(tensor) else tensor).any()  # type: ignore[attr-defined]
