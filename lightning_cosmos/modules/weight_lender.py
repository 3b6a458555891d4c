"""When a network may train on `WorkingWeights` or `BlockGraphs`, and for how long their rounded weights are good."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_cosmos import internals, sharding
from lightning_cosmos.console import log
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.block_graphs import BlockGraphs
from lightning_cosmos.networks.working_weights import WorkingWeights


class WeightLender:
    def __init__(self) -> None:
        self._runner: WorkingWeights | BlockGraphs | None = None
        self._good_in_step: int | None = None
        self._explained = False
        self._prepared: WeakSet[nn.Module] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def drop(self) -> None:
        """Give the memory back, for other work."""
        self._runner = self._good_in_step = None

    @contextmanager
    def lending(self, module: Any) -> Iterator[None]:
        if self._good_in_step != module.global_step:
            self._begin_update(module)
        self._good_in_step = module.global_step if internals.is_accumulating(module.trainer) else None
        if (runner := self._runner) is None:
            yield
            return
        module.net.block_runner = runner
        try:
            yield
        finally:
            module.net.block_runner = None
        if self._good_in_step is None:
            runner.weights_changed()
            self._prepare_ddp(module)

    def _prepare_ddp(self, module: Any) -> None:
        """Before the first reduction of a fit."""
        wrapper = module.trainer.model
        if not isinstance(wrapper, DistributedDataParallel) or wrapper in self._prepared:
            return
        self._prepared.add(wrapper)
        self.drop()  # DDP is about to move the gradients and to make its buckets anew, and needs the room
        if module.device.type == "cuda":
            self._hold_back_reductions(module.net.transformer_blocks, torch.cuda.current_stream())

    def _hold_back_reductions(self, blocks: nn.Module, computing: torch.cuda.Stream) -> None:
        """DDP's hooks run on a stream of their own, which autograd does not hold back for a gradient added in place."""

        def wait(_: tuple) -> None:
            if self._good_in_step is None:
                torch.cuda.current_stream().wait_stream(computing)

        for weight in blocks.parameters():
            get_gradient_edge(weight).node.register_prehook(wait)

    def _begin_update(self, module: Any) -> None:
        graphs = module.cuda_graphs and _has_graphs(module.device)
        passed_over = isinstance(self._runner, BlockGraphs) and self._runner.awaited is None
        if not (graphs or module.trainer.accumulate_grad_batches > 1) or not _can_borrow(module):
            self._runner = None
        elif self._runner is None:
            self._runner = BlockGraphs() if graphs else WorkingWeights()
        else:
            self._runner.weights_changed()
        if module.cuda_graphs and (passed_over or not isinstance(self._runner, BlockGraphs)) and not self._explained:
            self._explained = True
            log.info(
                "cuda_graphs is not used: it needs all blocks of a CosmosDiT to train on a GPU in mixed precision, "
                "without FSDP, recomputation, hooks on weights, or torch.compile around the whole network."
            )


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _can_borrow(module: Any) -> bool:
    """Recomputation is chosen to save memory, FSDP has rounded copies of its own, and hooks expect every gradient."""
    return (
        isinstance(module.net, CosmosDiT)
        and module.trainer.precision in ("bf16-mixed", "16-mixed")
        and not module.activation_checkpointing
        and not sharding.fsdp_units(module)
        and all(
            weight.requires_grad and weight.dtype == torch.float32 and not internals.has_gradient_hooks(weight)
            for weight in module.net.transformer_blocks.parameters()
        )
    )
