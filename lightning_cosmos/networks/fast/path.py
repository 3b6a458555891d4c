"""When a network may train on `WorkingWeights` or `BlockGraphs`, and for how long their rounded weights are good."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_cosmos import internals
from lightning_cosmos.errors import log
from lightning_cosmos.networks import CosmosDiT
from lightning_cosmos.networks.fast.block_graphs import BlockGraphs
from lightning_cosmos.networks.fast.working_weights import WorkingWeights
from lightning_cosmos.networks.predict.layers import Block
from lightning_cosmos.parallel import sharding

_RESTLESS_STEPS = 4  # recording takes longer than several steps


class WeightLender:
    def __init__(self) -> None:
        self._runner: WorkingWeights | BlockGraphs | None = None
        self._good_for: tuple | None = None  # the state of the weights that were rounded, until the update ends
        self._recorded_in_steps: set[int] = set()
        self._restless = self._replayed = self._explained = False
        self._prepared: WeakSet[nn.Module] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def drop(self) -> None:
        """Give the memory back, for other work."""
        self._runner = self._good_for = None

    @contextmanager
    def lending(self, module: Any) -> Iterator[None]:
        if (runner := self._runner_for(module)) is None:
            yield
            return
        module.net.block_runner, bindings = runner, getattr(runner, "bindings", 0)
        try:
            yield
        except BaseException:  # the caller may go on, and the runner may be half made
            self.drop()
            raise
        finally:
            module.net.block_runner = None
        if isinstance(runner, BlockGraphs):
            self._replayed |= runner.awaited is not None
            if runner.bindings > bindings:
                self._note_recording(module.global_step)
        if not internals.is_accumulating(module.trainer):
            runner.weights_changed()
            self._prepare_ddp(module)

    @torch.compiler.disable
    def _runner_for(self, module: Any) -> WorkingWeights | BlockGraphs | None:
        # Only for those who ask for speed: with neither option, autograd does all that it usually does.
        if not (module.compile_blocks or module.cuda_graphs) or not isinstance(module.net, CosmosDiT):
            return None
        weights = module.net.transformer_blocks.parameters()
        state = (module.global_step, *((internals.times_written(weight), weight.requires_grad) for weight in weights))
        if state != self._good_for:
            self._renew(module)
        self._good_for = state if internals.is_accumulating(module.trainer) else None
        return self._runner

    def _renew(self, module: Any) -> None:
        graphs = module.cuda_graphs and _has_graphs(module.device) and not self._restless
        if not (graphs or module.trainer.accumulate_grad_batches > 1) or not _can_borrow(module):
            self._runner = None
        elif self._runner is None:
            self._runner = BlockGraphs() if graphs else WorkingWeights()
        else:
            self._runner.weights_changed()

    def _note_recording(self, step: int) -> None:
        self._recorded_in_steps.add(step)
        if all(step - back in self._recorded_in_steps for back in range(_RESTLESS_STEPS)):
            self._restless = True
            self.drop()
            log.info(
                f"cuda_graphs is now off: the graphs were recorded again in {_RESTLESS_STEPS} steps running. That "
                "follows each validation or eval(), and anything that replaces a gradient instead of changing it."
            )

    def explain_unused_graphs(self) -> None:
        if not self._replayed and not self._explained:
            self._explained = True
            log.info(
                "cuda_graphs is not used: it needs DiffusionModule.training_step to train all of a CosmosDiT's own "
                "blocks on a GPU in mixed precision, without FSDP, recomputation, hooks, added weights, or "
                "torch.compile around the whole network."
            )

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
            if self._good_for is None:
                torch.cuda.current_stream().wait_stream(computing)

        for weight in blocks.parameters():
            get_gradient_edge(weight).node.register_prehook(wait)


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _can_borrow(module: Any) -> bool:
    """Recomputation is chosen to save memory, FSDP has rounded copies of its own, and hooks expect every gradient."""
    return (
        module.trainer.precision in ("bf16-mixed", "16-mixed")
        and not module.activation_checkpointing
        and not sharding.fsdp_units(module)
        and _only_stacked_weights(module.net.transformer_blocks)
        and all(
            weight.requires_grad and weight.dtype == torch.float32 and not internals.has_gradient_hooks(weight)
            for weight in module.net.transformer_blocks.parameters()
        )
    )


def _only_stacked_weights(blocks: nn.ModuleList) -> bool:
    """False if someone has added, tied or parametrized a weight, or put in a block of their own."""
    stacks = (stack for block in blocks for stack in block.stacks().values())  # type: ignore[operator]
    stacked = (id(layer.weight) for stack in stacks for layer in stack)
    return all(type(block) is Block for block in blocks) and sorted(stacked) == sorted(map(id, blocks.parameters()))
