"""When a network may train on `WorkingWeights`, and for how long they are good."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_cosmos import internals, sharding
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.working_weights import WorkingWeights


class WeightLender:
    def __init__(self) -> None:
        self._kept: WorkingWeights | None = None  # between the micro-batches of one update
        self._step = 0

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def drop(self) -> None:
        self._kept = None

    @contextmanager
    def lending(self, module: Any) -> Iterator[None]:
        working = self._kept if self._step == module.global_step else None
        self._kept, self._step = None, module.global_step
        if working is None and not _can_borrow(module):
            yield
            return
        working = module.net.working_weights = working or WorkingWeights()
        try:
            yield
        finally:
            module.net.working_weights = None
        if internals.is_accumulating(module.trainer):
            self._kept = working


def _can_borrow(module: Any) -> bool:
    """Recomputation is chosen to save memory, FSDP has rounded copies of its own, and hooks expect every gradient."""
    return (
        isinstance(module.net, CosmosDiT)
        and module.trainer.accumulate_grad_batches > 1
        and module.trainer.precision in ("bf16-mixed", "16-mixed")
        and not module.activation_checkpointing
        and not sharding.fsdp_units(module)
        and all(
            weight.requires_grad and weight.dtype == torch.float32 and not internals.has_gradient_hooks(weight)
            for weight in module.net.transformer_blocks.parameters()
        )
    )
