"""Which blocks the fast path may take apart. Whatever a user has changed runs as they wrote it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from lightning_cosmos import internals
from lightning_cosmos.networks.fast.blocks import BlockForward
from lightning_cosmos.networks.fast.matrices import StackedBlock


def is_stock(module: nn.Module) -> bool:
    """Whether all inside it is torch's code or ours, with no hook."""
    parts = internals.parts_of(module)[1:]
    return (
        not internals.has_hooks(module)
        and all(
            kind.__module__.startswith(("torch.nn.modules.", "lightning_cosmos.")) for kind in set(map(type, parts))
        )
        and all(isinstance(vars(part)["forward"], BlockForward) for part in parts if "forward" in vars(part))
    )


def can_borrow(blocks: Iterable[Any]) -> bool:
    """False if someone has added, tied, hooked or parametrized a weight, frozen part of a stack, or put in a block."""
    if not all(isinstance(block, StackedBlock) and "stacks" in vars(type(block)) for block in blocks):
        return False
    stacks = [[layer.weight for layer in layers] for block in blocks for layers in block.all_stacks().values()]
    owned = dict.fromkeys(id(weight) for block in blocks for weight in block.parameters())
    return sorted(id(weight) for weights in stacks for weight in weights) == sorted(owned) and all(
        weight.shape == weights[0].shape
        and weight.requires_grad == weights[0].requires_grad
        and (not weight.requires_grad or (weight.dtype == torch.float32 and not internals.has_gradient_hooks(weight)))
        for weights in stacks
        for weight in weights
    )
