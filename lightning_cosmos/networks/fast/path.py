"""The one owner of the fast path: what is switched on, when it may be used, and how long rounded weights are good."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_cosmos import internals
from lightning_cosmos.errors import log, optional_import, require
from lightning_cosmos.kernels.dispatch import has_triton
from lightning_cosmos.networks.fast.block_graphs import BlockGraphs
from lightning_cosmos.networks.fast.blocks import BlockForward, Recompute
from lightning_cosmos.networks.fast.matrices import StackedBlock
from lightning_cosmos.networks.fast.working_weights import WorkingWeights
from lightning_cosmos.networks.network import Network
from lightning_cosmos.networks.projection import Projection
from lightning_cosmos.parallel import sharding

_RESTLESS_STEPS = 4  # recording takes longer than several steps
_FP8_ALIGNMENT = 16  # of both dimensions of a weight


class FastPath:
    """One for each run of a trainer."""

    def __init__(self, compile: bool, recompute: Recompute, fp8: bool, graphs: bool) -> None:
        self.compile, self.recompute, self.fp8, self.graphs = compile, recompute, fp8, graphs
        self.runner: WorkingWeights | BlockGraphs | None = None
        self._good_for: tuple | None = None  # the state of the weights that were rounded, until the update ends
        self._recorded_in_steps: set[int] = set()
        self._restless = self._replayed = self._explained = False
        self._prepared: WeakSet[nn.Module] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.compile, self.recompute, self.fp8, self.graphs)

    def prepare(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Once, before sharding."""
        if self.fp8:
            _use_fp8(model, device)
        if self.compile or self.recompute:
            require(blocks, "This model has no ModuleList to compile or recompute. Define its blocks() method.")
            for block in blocks:
                block.forward = BlockForward(block, self.compile, self.recompute)

    def round_frozen(self, net: nn.Module, precision: str) -> None:
        """Autocast would round frozen matrices to bf16 at every use. Doing it once halves their memory."""
        for layer in net.modules() if precision == "bf16-mixed" and not sharding.fsdp_units(net) else ():
            if isinstance(layer, Projection) and not layer.weight.requires_grad:
                layer.weight.data = layer.weight.data.bfloat16()

    def drop(self) -> None:
        """Give the memory back, for other work."""
        self.runner = self._good_for = None

    @contextmanager
    def lending(self, net: Network, trainer: Any) -> Iterator[None]:
        """Around a training step's forward pass: the network's `block_runner` is set, if one may be used."""
        if (runner := self._runner_for(net, trainer)) is None:
            yield
            return
        net.block_runner, bindings = runner, runner.bindings if isinstance(runner, BlockGraphs) else 0
        try:
            yield
        except BaseException:  # the caller may go on, and the runner may be half made
            self.drop()
            raise
        finally:
            net.block_runner = None
        if isinstance(runner, BlockGraphs):
            self._replayed |= runner.awaited is not None
            if runner.bindings > bindings:
                self._note_recording(trainer.global_step)
        if not internals.is_accumulating(trainer):
            runner.weights_changed()
            self._prepare_ddp(net, trainer)

    @torch.compiler.disable
    def _runner_for(self, net: Network, trainer: Any) -> WorkingWeights | BlockGraphs | None:
        # Only for those who ask for speed: with neither option, autograd does all that it usually does.
        if not (self.compile or self.graphs) or not (blocks := net.stacked_blocks()):
            return None
        weights = blocks.parameters()
        state = (trainer.global_step, *((internals.times_written(weight), weight.requires_grad) for weight in weights))
        if state != self._good_for:
            self._renew(blocks, trainer)
        self._good_for = state if internals.is_accumulating(trainer) else None
        return self.runner

    def _renew(self, blocks: nn.ModuleList, trainer: Any) -> None:
        graphs = self.graphs and _has_graphs(trainer.strategy.root_device) and not self._restless
        # Recomputation is chosen to save memory, and FSDP has rounded copies of its own.
        excluded = self.recompute or sharding.fsdp_units(blocks) or trainer.precision not in ("bf16-mixed", "16-mixed")
        if not (graphs or trainer.accumulate_grad_batches > 1) or excluded or not _can_borrow(blocks):
            self.runner = None
        elif self.runner is None:
            self.runner = BlockGraphs() if graphs else WorkingWeights()
        else:
            self.runner.weights_changed()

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
        if self.graphs and not self._replayed and not self._explained:
            self._explained = True
            log.info(
                "cuda_graphs is not used: it needs DiffusionModule.training_step to train all of a CosmosDiT's own "
                "blocks on a GPU in mixed precision, without FSDP, recomputation, hooks, added weights, or "
                "torch.compile around the whole network."
            )

    def _prepare_ddp(self, net: Network, trainer: Any) -> None:
        """Before the first reduction of a fit."""
        wrapper = trainer.model
        if not isinstance(wrapper, DistributedDataParallel) or wrapper in self._prepared:
            return
        self._prepared.add(wrapper)
        self.drop()  # DDP is about to move the gradients and to make its buckets anew, and needs the room
        if trainer.strategy.root_device.type == "cuda":
            self._hold_back_reductions(net.stacked_blocks(), torch.cuda.current_stream())

    def _hold_back_reductions(self, blocks: nn.Module, computing: torch.cuda.Stream) -> None:
        """DDP's hooks run on a stream of their own, which autograd does not hold back for a gradient added in place."""

        def wait(_: tuple) -> None:
            if self._good_for is None:
                torch.cuda.current_stream().wait_stream(computing)

        for weight in blocks.parameters():
            get_gradient_edge(weight).node.register_prehook(wait)


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _can_borrow(blocks: Any) -> bool:
    """False if someone has added, tied, frozen, hooked or parametrized a weight, or put in a block of their own."""
    if not all("stacks" in vars(type(block)) for block in blocks):
        return False
    stacked = [layer.weight for block in blocks for stack in block.stacks().values() for layer in stack]
    return sorted(map(id, stacked)) == sorted(map(id, blocks.parameters())) and all(
        weight.requires_grad and weight.dtype == torch.float32 and not internals.has_gradient_hooks(weight)
        for weight in stacked
    )


def _use_fp8(model: nn.Module, device: torch.device) -> None:
    """Off a GPU the arithmetic is emulated, which is slow and only good for trying a config."""
    is_able = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
    require(is_able, "FP8 needs a GPU of compute capability 8.9 or more, such as an H100. Leave out --config fp8.")
    if not has_triton(device):
        optional_import("torchao.float8", "fp8")
    blocks = [block for block in model.modules() if isinstance(block, StackedBlock)]
    # The other products are too small to repay their casts.
    large = [layers for b in blocks for name, layers in b.stacks().items() if name not in b.SMALL + b.ON_TEXT]
    aligned = [layer for layers in large for layer in layers if math.gcd(*layer.weight.shape) % _FP8_ALIGNMENT == 0]
    require(aligned, "FP8 needs a CosmosDiT whose widths are multiples of 16. Leave out --config fp8.")
    for layer in aligned:
        layer.fp8 = True
