"""The blocks' forward and backward passes as CUDA graphs.

On short clips and images a block's hundred kernels can take longer to launch than to run. A graph launches them all at
once, but always on the same addresses: so weights, gradients and activations keep their memory from step to step.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_cosmos import internals
from lightning_cosmos.errors import require
from lightning_cosmos.networks.fast.matrices import NO_SHORTCUTS, Shortcuts, StackedBlock
from lightning_cosmos.networks.fast.memory_plan import MemoryPlan
from lightning_cosmos.networks.fast.working_weights import WorkingWeights


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Replay:
    """A function of tensors, without gradients. Each call overwrites the `output` of the one before."""

    def __init__(self, function: Callable[..., Any], *examples: Tensor) -> None:
        self._inputs, self._graph = [tensor.clone() for tensor in examples], torch.cuda.CUDAGraph()
        with torch.cuda.device_of(examples[0]):
            stream = _capture_stream(torch.cuda.current_device())
            with _on(stream):
                function(*self._inputs)  # compiling and tuning cannot be captured
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self.output = function(*self._inputs)
        self(*examples)

    def __call__(self, *inputs: Tensor) -> Any:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed.copy_(given)
        self._graph.replay()
        return self.output


class _Recording(NamedTuple):
    """The graphs for one shape, and the tensors that they read and write."""

    inputs: list[Tensor]
    forward: torch.cuda.CUDAGraph
    output: Tensor
    d_output: Tensor
    backward: list[torch.cuda.CUDAGraph]


class BlockGraphs:
    """Runs blocks as `WorkingWeights` does. Call `weights_changed` after an update. Dropping it frees its memory."""

    with_gradients = True

    def __init__(self, plan: MemoryPlan | None = None) -> None:
        self._plan = plan
        self._stream = _capture_stream(torch.cuda.current_device())
        self._stand_ins: dict[Tensor, Tensor] = {}  # they share the weights' memory, and own the gradients'
        self._recordings: dict[tuple, _Recording] = {}
        self._rounded = False
        self._rounding: Any = None
        self._unrecorded = WorkingWeights()
        self.bindings = 0  # each means recording all graphs again
        self.awaited: tuple[object, int] | None = None  # the forward pass, and the block, whose backward pass is next

    def weights_changed(self) -> None:
        self._rounded = False
        self._unrecorded.weights_changed()

    @torch.compiler.disable
    def run(self, blocks: Sequence[StackedBlock], *inputs: Tensor, shortcuts: Shortcuts = NO_SHORTCUTS) -> Tensor:
        is_admitted = self._plan is None or self._plan.admits_graphs(inputs)
        if not is_admitted:  # the graphs' memory may be needed
            self._recordings, self._stand_ins, self._working, self._rounding = {}, {}, WorkingWeights(), None
        if not is_admitted or any(internals.has_hooks(block) for block in blocks):  # a replay would not call them
            return self._unrecorded.run(blocks, *inputs, shortcuts=shortcuts)
        if not self._stand_ins or any(_has_moved(*pair) for pair in self._stand_ins.items()):
            self._bind(blocks, inputs[0].dtype)
        key = (shortcuts, *((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs))
        if key not in self._recordings:
            self._record(key, blocks, inputs, shortcuts)
        if not self._rounded:
            self._rounding.replay()
            self._rounded = True
        recording, ticket = self._recordings[key], object()
        x = _Forward.apply(recording, *inputs)
        for index, weights in enumerate(self._weights):
            x = _Backward.apply(self, recording, (ticket, index), x, *weights)
        self.awaited = (ticket, len(blocks) - 1)
        return x

    def _bind(self, blocks: Sequence[StackedBlock], dtype: torch.dtype) -> None:
        """Gradients stay where they are, which under DDP is in its buckets."""
        self._recordings, self._stand_ins, self._rounded = {}, {}, False
        self.bindings += 1
        self._unrecorded = WorkingWeights()
        self._weights = [_trained(block) for block in blocks]
        self._stand_ins = {weight: _stand_in(weight, weight.grad) for weights in self._weights for weight in weights}
        self._working = WorkingWeights(self._stand_ins)
        WorkingWeights().round(blocks[0], dtype)  # compiling its kernels cannot be captured
        for block in blocks:
            self._working.round_frozen(block, dtype)
        with self._capturing() as rounding:
            for block in blocks:
                self._working.round(block, dtype)
        self._rounding = rounding  # only now, as the one before may not be destroyed during a capture

    @contextmanager
    def _capturing(self, pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        # The loader's and the checkpoint's threads go on using CUDA meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
            yield graph

    def _record(self, key: tuple, blocks: Sequence[StackedBlock], examples: Sequence[Tensor], skips: Shortcuts) -> None:
        # All shapes share one pool. The largest lays it out, or its pieces would be too small and it would grow.
        if all(examples[0].numel() > other.output.numel() for other in self._recordings.values()):
            self._recordings, self._pool = {}, torch.cuda.graph_pool_handle()
        each_skips = [NO_SHORTCUTS] * (len(blocks) - 1) + [skips]
        for shortcuts in dict.fromkeys(each_skips):
            self._warm_up(blocks[0], _leaves(examples), shortcuts)
        inputs, passes = self._shared(_leaves(examples)), []
        x, d_output = inputs[0], torch.zeros_like(inputs[0])
        with self._capturing(self._pool) as forward:
            for block, shortcuts in zip(blocks, each_skips, strict=True):
                passes.append((x, self._working.run([block], x, *inputs[1:], shortcuts=shortcuts)))
                x = passes[-1][1].detach().requires_grad_()
        recording = _Recording(inputs, forward, x.detach(), d_output, backward=[])
        while passes:  # a graph for each block, so that DDP reduces one's gradients while the next is computed
            x, output = passes.pop()
            with self._capturing(self._pool) as backward:
                _backpropagate(output, d_output)
            recording.backward.insert(0, backward)
            d_output = x.grad  # type: ignore[assignment]
        self._recordings[key] = recording

    def _shared(self, inputs: list[Tensor]) -> list[Tensor]:
        """With other recordings' in place of those that take no gradient. Each bucket would hold a large text."""
        held = {_slot(*each): each[1] for other in self._recordings.values() for each in enumerate(other.inputs)}
        return [own if own.requires_grad else held.get(_slot(place, own), own) for place, own in enumerate(inputs)]

    def _warm_up(self, block: StackedBlock, inputs: list[Tensor], shortcuts: Shortcuts) -> None:
        """Compiling and tuning cannot be captured. This has gradients of its own, as the inputs may hold a NaN."""
        with _on(self._stream):
            stand_ins = {weight: _stand_in(weight, None) for weight in _trained(block)}
            output = WorkingWeights(stand_ins).run([block], *inputs, shortcuts=shortcuts)
            _backpropagate(output, torch.zeros_like(output))

    def gradient_for_autograd(self, weight: Tensor) -> Tensor | None:
        """Before a block's backward pass: None to add to the weight's gradient, or else the zeros to add to."""
        total: Any = self._stand_ins[weight].grad
        if weight.grad is not None and weight.grad.data_ptr() == total.data_ptr():
            return None
        return total.zero_().detach()


class _Forward(torch.autograd.Function):
    """Replays all forward passes. Its own backward pass comes last, and only collects the inputs' gradients."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, *inputs: Tensor) -> Tensor:
        ctx.recording = recording
        for fixed, given in zip(recording.inputs, inputs, strict=True):
            fixed.copy_(given)
        recording.forward.replay()
        return recording.output.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, ctx.recording = ctx.recording.inputs, None  # a loss that someone keeps must not keep the pool
        return None, *(None if fixed.grad is None else fixed.grad.clone() for fixed in inputs)


class _Backward(torch.autograd.Function):
    """Replays one block's backward pass. The gradient that it passes on only keeps the order."""

    @staticmethod
    def forward(
        ctx: Any, graphs: BlockGraphs, recording: _Recording, turn: tuple, x: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.state, ctx.turn = (graphs, recording, weights), turn
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> tuple[Tensor | None, ...]:
        plain = internals.backward_fills_all_gradients() and not torch.is_grad_enabled()
        require(
            plain and ctx.state and ctx.state[0].awaited == ctx.turn,
            "cuda_graphs allows one forward and one backward pass through the network at a time, with no "
            "torch.autograd.grad or second derivatives. Turn it off.",
        )
        (graphs, recording, weights), ctx.state, (ticket, index) = ctx.state, None, ctx.turn
        graphs.awaited = (ticket, index - 1)
        if index == len(recording.backward) - 1:
            recording.d_output.copy_(d_x)
        gradients = [graphs.gradient_for_autograd(weight) for weight in weights]
        recording.backward[index].replay()
        return None, None, None, d_x, *gradients


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Always the same one, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def _trained(block: StackedBlock) -> list[Tensor]:
    return [weight for weight in block.parameters() if weight.requires_grad]


def _stand_in(weight: Tensor, gradient: Tensor | None) -> Tensor:
    stand_in = weight.detach().requires_grad_()
    stand_in.grad = torch.zeros_like(weight) if gradient is None else gradient.detach()
    return stand_in


def _has_moved(weight: Tensor, stand_in: Any) -> bool:
    gradient = stand_in.grad if weight.grad is None else weight.grad
    return weight.data_ptr() != stand_in.data_ptr() or gradient.data_ptr() != stand_in.grad.data_ptr()


def _slot(place: int, tensor: Tensor) -> tuple:
    return place, tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def _leaves(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]


def _backpropagate(output: Tensor, gradient: Tensor) -> None:
    with torch.autocast(output.device.type, enabled=False):  # as in an ordinary backward pass
        output.backward(gradient)
