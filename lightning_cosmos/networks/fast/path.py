"""The one owner of the fast path: what is switched on, when it may be used, and how long rounded weights are good."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_cosmos import internals
from lightning_cosmos.errors import log, require
from lightning_cosmos.networks.fast import block_graphs
from lightning_cosmos.networks.fast.block_graphs import BlockGraphs
from lightning_cosmos.networks.fast.blocks import BlockForward, Recompute
from lightning_cosmos.networks.fast.compiling import keep_compiled_code
from lightning_cosmos.networks.fast.eligibility import can_borrow
from lightning_cosmos.networks.fast.float8_layers import layers_for_float8
from lightning_cosmos.networks.fast.matrices import StackedBlock
from lightning_cosmos.networks.fast.memory_plan import MemoryPlan
from lightning_cosmos.networks.fast.working_weights import WorkingWeights
from lightning_cosmos.networks.network import Network
from lightning_cosmos.networks.projection import Projection
from lightning_cosmos.parallel import sharding
from lightning_cosmos.parallel.context import context_of

_RESTLESS_STEPS = 4  # recording takes longer than several steps
_PLANNING_STEPS = 10  # by then images and clips have both been seen to fit, or not


class FastPath:
    """One for each run of a trainer."""

    def __init__(self, compile: bool, recompute: Recompute, fp8: bool, graphs: bool) -> None:
        self.compile, self.recompute, self.fp8, self.graphs = compile, recompute, fp8, graphs
        self.runner: WorkingWeights | BlockGraphs | None = None
        self._good_for: tuple | None = None  # the state of the weights that were rounded, until the update ends
        self._frozen: tuple = ()  # likewise, for as long as the runner lives
        self._plan: MemoryPlan | None = None
        self._recorded_in_steps: set[int] = set()
        self._restless = self._replayed = self._explained = False
        self._prepared: WeakSet[nn.Module] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.compile, self.recompute, self.fp8, self.graphs)

    def prepare(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        """Once, before sharding."""
        if self.fp8:
            stacked = [block for block in model.modules() if isinstance(block, StackedBlock)]
            for layer in layers_for_float8(stacked, device, "Leave out --config fp8."):
                layer.fp8 = True  # type: ignore[assignment]
        if self.compile:
            keep_compiled_code()  # before validation or an encoder builds the first kernel
        if self.compile or self.recompute:
            require(blocks, "This model has no ModuleList to compile or recompute. Define its blocks() method.")
            for index, block in enumerate(blocks):
                block.forward = BlockForward(block, self.compile, self.recompute, index)

    def plan_memory(self, blocks: Sequence[nn.Module]) -> None:
        """For each run, which may be on another card."""
        self._plan = MemoryPlan(len(blocks), self.graphs) if self.recompute == "auto" else None
        for block in blocks:
            if isinstance(block.forward, BlockForward):
                block.forward.plan = self._plan

    def note_encoding(self, working_bytes: float) -> None:
        if self._plan is not None:
            self._plan.encoder_bytes = working_bytes

    def note_update(self) -> None:
        if self._plan is not None:
            self._plan.updates += 1
        self._explain_unused_graphs()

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
            fixed = [sharding.local(weight) for weight in blocks.parameters() if not weight.requires_grad]
            frozen = tuple((internals.times_written(weight), weight.data_ptr()) for weight in fixed)
            self.runner, self._frozen = self.runner if frozen == self._frozen else None, frozen
            self._renew(blocks, trainer)
        self._good_for = state if internals.is_accumulating(trainer) else None
        return self.runner

    def _renew(self, blocks: nn.ModuleList, trainer: Any) -> None:
        graphs = self.graphs and block_graphs.has_graphs(trainer.strategy.root_device) and not self._restless
        graphs &= context_of(trainer).size == 1
        graphs &= all(any(weight.requires_grad for weight in block.parameters()) for block in blocks)
        saves_memory = self.recompute and self._plan is None  # `auto` makes up for the copies by recomputing more
        # FSDP has rounded copies of its own.
        excluded = saves_memory or sharding.fsdp_units(blocks) or trainer.precision not in ("bf16-mixed", "16-mixed")
        if not (graphs or self._frozen or trainer.accumulate_grad_batches > 1) or excluded or not can_borrow(blocks):
            self.runner = None
        elif self.runner is None:
            self.runner = BlockGraphs(self._plan) if graphs else WorkingWeights()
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

    def _explain_unused_graphs(self) -> None:
        is_undecided = self._plan is not None and self._plan.updates < _PLANNING_STEPS
        if self.graphs and not self._replayed and not self._explained and not is_undecided:
            self._explained = True
            log.info(
                "cuda_graphs is not used: it needs DiffusionModule.training_step to train each of a built-in "
                "network's own blocks on a GPU in mixed precision, with memory to spare, and without FSDP, context "
                "parallelism, recomputation, hooks, added weights, or torch.compile around the whole network."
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
            if weight.requires_grad:
                get_gradient_edge(weight).node.register_prehook(wait)
