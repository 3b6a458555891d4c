"""The blocks in sampling: weights cast once, the text read once, and a CUDA graph for each shape."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_cosmos import internals
from lightning_cosmos.errors import require
from lightning_cosmos.kernels import float8
from lightning_cosmos.kernels.dispatch import has_triton
from lightning_cosmos.networks.fast import block_graphs, memory_plan
from lightning_cosmos.networks.fast.block_graphs import Replay
from lightning_cosmos.networks.fast.blocks import compiled_block
from lightning_cosmos.networks.fast.eligibility import can_borrow, is_stock
from lightning_cosmos.networks.fast.float8_layers import layers_for_float8
from lightning_cosmos.networks.fast.matrices import Matrix, Shortcuts, StackedBlock, stack, with_adapters
from lightning_cosmos.networks.network import Network
from lightning_cosmos.networks.projection import Projection

_WORTH_COMPILING = 5e11  # values that pass through a block, over all blocks and calls
_LARGEST_GRAPH = 1 << 25  # values in a block's input; above, the GPU is slower than the host that feeds it
_GRAPHS, _TEXTS = 4, 4


class SamplingPath:
    """Holds the casts and graphs of one network. A caller that samples again and again keeps it."""

    with_gradients = False

    def __init__(self) -> None:
        self._good_for: tuple | None = None
        self._start(fp8=set())

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def _start(self, fp8: set[nn.Module]) -> None:
        self._fp8 = fp8
        self._dtype: torch.dtype | None = None
        self._matrices: dict[StackedBlock, dict[str, Matrix]] = {}
        self._graphs: LRUCache[tuple, _Graphs] = LRUCache(_GRAPHS)
        self._seen: LRUCache[tuple, bool] = LRUCache(16 * _GRAPHS)
        self._results: LRUCache[tuple, tuple[Tensor, Any]] = LRUCache(_TEXTS)

    @contextmanager
    def lending(self, net: Network, fp8: bool, compile: bool | None, calls: int, step: int) -> Iterator[None]:
        """Around a sampler's `calls` of the network, whose weights are those of that optimizer step."""
        blocks = net.stacked_blocks()
        is_plain = not (blocks and is_stock(blocks)) or any(internals.is_compiled(each) for each in (net, *blocks))
        held = () if is_plain else internals.weights_of(blocks)
        weights = [(internals.times_written(weight), weight.data_ptr()) for weight in held]
        if not is_plain and (state := (fp8, step, weights)) != self._good_for:
            is_plain = not can_borrow(blocks)
            self._good_for = None if is_plain else state
            _watched()[self] = {id(weight) for weight in blocks.parameters()}
            self._start(set(layers_for_float8(blocks, next(blocks.parameters()).device) if fp8 else ()))
        require(
            not (fp8 and is_plain), "dtype float8 needs a built-in network's own blocks, without hooks. Use bfloat16."
        )
        self._compile, self._calls = compile, calls
        before, net.block_runner = net.block_runner, None if is_plain else self
        try:
            yield
        finally:
            net.block_runner = before
            self._results.clear()

    def once(self, function: Callable[..., Any], tensor: Tensor, *settings: Any) -> Any:
        """The result for this very tensor, if it has been asked for before."""
        key = (function, id(tensor), internals.times_written(tensor), *settings)
        if key not in self._results:
            self._results[key] = (tensor, function(tensor, *settings))  # holding the tensor reserves its id
        return self._results[key][1]

    @torch.compiler.disable
    def run(self, blocks: Sequence[StackedBlock], x: Tensor, text: Tensor, *rest: Tensor, shortcuts: Shortcuts) -> Any:
        work, device = x.numel() * len(blocks) * self._calls, x.device.type
        compile = has_triton(x.device) and work >= _WORTH_COMPILING if self._compile is None else self._compile
        self._cast(blocks, x)

        def forward(x: Tensor, texts: Sequence[Any], *rest: Tensor) -> Tensor:
            for index, (block, text) in enumerate(zip(blocks, texts, strict=True)):
                options = shortcuts.of_block(index, len(blocks))
                call = compiled_block if compile and options.keys() <= {"split"} else type(block).forward
                x = call(block, x, text, *rest, self._matrices_of(block, x.dtype), **options)
            return x

        autocast = (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        with torch.autocast(device, *autocast, cache_enabled=False):  # a graph would outlive the casts in that cache
            key = (*((each.shape, each.dtype) for each in (x, text, *rest)), shortcuts, compile, autocast)
            key += (torch.is_inference_mode_enabled(),)
            is_repeated, self._seen[key] = key in self._seen, True
            is_launch_bound = block_graphs.has_graphs(x.device) and x.numel() <= _LARGEST_GRAPH
            if not (is_repeated and is_launch_bound and self._matrices) or shortcuts.split.ranks > 1:
                return forward(x, self.once(self._read, text, tuple(blocks), x.dtype, x.shape[-1]), *rest)
            if key not in self._graphs:
                read = Replay(lambda text: [each.read_text(text, self._matrices[each]) for each in blocks], text)
                self._graphs[key] = _Graphs(read, Replay(lambda x, *rest: forward(x, read.output, *rest), x, *rest))
            return self._graphs[key](x, text, *rest)

    def _read(self, text: Tensor, blocks: Sequence[StackedBlock], dtype: torch.dtype, width: int) -> list[Any]:
        """Each block's keys and values or, if they would crowd the card, the text itself."""
        if not _fits(4 * 2 * len(blocks) * text.shape[:-1].numel() * width * dtype.itemsize, text.device):
            return [block.own_text(text) for block in blocks]
        return [block.read_text(text, self._matrices_of(block, dtype)) for block in blocks]

    def _cast(self, blocks: Sequence[StackedBlock], x: Tensor) -> None:
        """Without room for the copies, each call makes them one block at a time."""
        if self._matrices and self._dtype == x.dtype:
            return
        self._matrices, self._dtype = {}, x.dtype
        self._graphs.clear()
        stacks = [layers for block in blocks for layers in block.stacks().values()]
        copied = [each for each in stacks if len(each) > 1 or each[0].weight.dtype != x.dtype or each[0] in self._fp8]
        if _fits(2 * sum(layer.weight.numel() for layers in copied for layer in layers) * x.itemsize, x.device):
            with torch.inference_mode(False), torch.no_grad():
                self._matrices = {block: self._matrices_of(block, x.dtype) for block in blocks}

    def _matrices_of(self, block: StackedBlock, dtype: torch.dtype) -> dict[str, Matrix]:
        stacks = {} if block in self._matrices else block.all_stacks()
        made = {name: _matrix(layers, dtype, layers[0] in self._fp8) for name, layers in stacks.items()}
        return with_adapters(made) if made else self._matrices[block]


@functools.cache
def _watched() -> WeakKeyDictionary[SamplingPath, set[int]]:
    """Each path's weights. A fused optimizer's writes are not counted, so its step has to outdate their casts."""
    paths: WeakKeyDictionary[SamplingPath, set[int]] = WeakKeyDictionary()

    def outdate(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for path, weights in list(paths.items()):
            if any(id(weight) in weights for group in optimizer.param_groups for weight in group["params"]):
                path._good_for = None

    register_optimizer_step_post_hook(outdate)
    return paths


class _Graphs:
    """One that reads the text, which is replayed only for another text, and one for the blocks."""

    def __init__(self, read: Replay, forward: Replay) -> None:
        self._read, self._forward = read, forward
        self._text: tuple[Tensor, int] | None = None

    def __call__(self, x: Tensor, text: Tensor, *rest: Tensor) -> Tensor:
        if self._text is None or self._text[0] is not text or self._text[1] != internals.times_written(text):
            self._read(text)
            self._text = (text, internals.times_written(text))
        return self._forward(x, *rest).clone()


def _matrix(layers: list[nn.Linear], dtype: torch.dtype, fp8: bool) -> Matrix:
    weight = stack(layers).detach()
    if weight.ndim == 1:  # autocast leaves these alone too
        return Matrix(weight)
    weight = weight.to(dtype)  # also before FP8, so that weights which are stored rounded give the same
    if not fp8:
        return Matrix(weight)
    return Matrix(weight.new_empty_strided(weight.shape, (0, 0)), float8.cast(weight, float8.VALUES, 0))


def _fits(size: int, device: torch.device) -> bool:
    return (free := memory_plan.room(device)) is None or size <= free


def round_for_good(net: Network, dtype: torch.dtype) -> None:
    """Halve the memory of a network that will only sample, and only in that precision. Its results stay the same."""
    blocks = net.stacked_blocks()
    for layer in blocks.modules() if is_stock(blocks) else ():
        if isinstance(layer, Projection):
            layer.weight.requires_grad_(False).data = layer.weight.data.to(dtype)
