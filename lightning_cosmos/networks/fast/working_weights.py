"""Mixed precision for an update of several micro-batches.

Autocast would round every weight again for each micro-batch, then widen its gradient, then add that to the total.
Here weights are rounded once an update, and the matrix product itself adds to the float32 total. Frozen weights are
rounded once for all updates.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_cosmos import internals
from lightning_cosmos.kernels.accumulate import accumulate
from lightning_cosmos.kernels.dispatch import fuses
from lightning_cosmos.kernels.float8 import Float8
from lightning_cosmos.networks.fast.float8_layers import cast_weight
from lightning_cosmos.networks.fast.matrices import (
    NO_SHORTCUTS,
    Matrix,
    Shortcuts,
    StackedBlock,
    stack,
    wants_float8,
    with_adapters,
)


class _Stack(NamedTuple):
    name: str
    weights: list[Tensor]
    rounded: Tensor  # under FP8 it has only the shape
    float8: Float8 | None
    deferred: bool


class WorkingWeights:
    """Runs blocks on rounded weights. Call `weights_changed` after each update.

    Args:
        stand_ins: For each weight, another tensor to receive its gradient.
    """

    with_gradients = True

    def __init__(self, stand_ins: Mapping[Tensor, Tensor] | None = None) -> None:
        self._stand_ins = stand_ins or {}
        self._stacks: dict[StackedBlock, list[_Stack]] = {}
        self._frozen: dict[StackedBlock, dict[str, Matrix]] = {}

    def weights_changed(self) -> None:
        """Those that train. After a change to frozen ones, make a new `WorkingWeights`."""
        self._stacks = {}

    @torch.compiler.disable  # traced, it would add to the gradients that existed in the forward pass
    def run(
        self,
        blocks: Sequence[StackedBlock],
        x: Tensor,
        text: Tensor,
        *rest: Tensor,
        shortcuts: Shortcuts = NO_SHORTCUTS,
    ) -> Tensor:
        for index, block in enumerate(blocks):  # one at a time, so that DDP reduces its gradients during the next's
            options = shortcuts.of_block(index, len(blocks))
            x = block(x, text, *rest, self._matrices(block, x, text, options.get("unread_frames", 0)), **options)
        return x

    def round(self, block: StackedBlock, dtype: torch.dtype) -> list[_Stack]:
        if block not in self._stacks:
            self._stacks[block] = self._round(block, dtype, trained=True)
        return self._stacks[block]

    def round_frozen(self, block: StackedBlock, dtype: torch.dtype) -> dict[str, Matrix]:
        if block not in self._frozen:
            stacks = self._round(block, dtype, trained=False)
            self._frozen[block] = {each.name: Matrix(each.rounded, each.float8) for each in stacks}
        return self._frozen[block]

    def _round(self, block: StackedBlock, dtype: torch.dtype, trained: bool) -> list[_Stack]:
        stacks = [each for each in block.all_stacks().items() if each[1][0].weight.requires_grad == trained]
        return [_round(*each, self._stand_ins, dtype, each[0] in block.SMALL or "." in each[0]) for each in stacks]

    def _matrices(self, block: StackedBlock, x_BTND: Tensor, text_BLE: Tensor, unread: int) -> dict[str, Matrix]:
        stacks, (B, T, N, _) = self.round(block, x_BTND.dtype), x_BTND.shape
        weights = [weight for each in stacks for weight in each.weights]
        rows = dict.fromkeys(block.ON_TEXT, text_BLE.shape[:-1].numel()) | dict.fromkeys(block.ON_UNREAD, B * T * N)
        counts = [rows.get(each.name, B * (T - unread) * N) for each in stacks]
        takers = iter(_Collect.apply(stacks, counts, *weights) if stacks else ())
        trained = {
            each.name: Matrix(each.rounded, factors=(next(takers), next(takers)))
            if each.deferred
            else Matrix(next(takers), each.float8)
            for each in stacks
        }
        return with_adapters(trained | self.round_frozen(block, x_BTND.dtype))


@torch.no_grad()
def _round(name: str, layers: list[nn.Linear], stand_ins: Mapping, dtype: torch.dtype, small: bool) -> _Stack:
    weights = [stand_ins.get(layer.weight, layer.weight) for layer in layers]
    if weights[0].ndim == 1:  # autocast leaves these alone too
        return _Stack(name, weights, stack(layers), None, deferred=False)
    outputs, inputs = weights[0].shape
    if wants_float8(layers):
        blank = weights[0].new_empty_strided((len(weights) * outputs, inputs), (0, 0), dtype=dtype)
        return _Stack(name, weights, blank, cast_weight(stack(layers)), deferred=False)
    if not weights[0].requires_grad:  # one that is stored rounded needs no copy
        return _Stack(name, weights, stack(layers).detach().to(dtype), None, deferred=False)
    rounded = weights[0].new_empty((len(weights) * outputs, inputs), dtype=dtype)
    for part, weight in zip(rounded.split(outputs), weights, strict=True):
        part.copy_(weight)
    return _Stack(name, weights, rounded, None, deferred=not small)


class _Collect(torch.autograd.Function):
    """Its outputs take a block's gradients, or their factors, on behalf of the weights.

    Autograd is handed the first micro-batch's gradients. Later ones are added in place, and it is handed None, on which
    DDP's hooks still fire.
    """

    @staticmethod
    def forward(ctx: Any, stacks: list[_Stack], rows: list[int], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.targets = [(each.weights, each.deferred) for each in stacks]
        takers = []
        for each, count in zip(stacks, rows, strict=True):
            if each.deferred:
                takers += [each.rounded.new_empty(()).expand(count, width) for width in each.rounded.shape]
            else:
                takers.append(each.rounded.detach())
        return tuple(takers)

    @staticmethod
    def backward(ctx: Any, *taken: Tensor) -> tuple[Tensor | None, ...]:
        arrivals, gradients = iter(taken), []
        for weights, deferred in ctx.targets:
            if deferred:
                parts, x = next(arrivals).T.chunk(len(weights)), next(arrivals)
                gradients += [_add_product(weight, part, x) for weight, part in zip(weights, parts, strict=True)]
            else:
                gradients += map(_add, weights, next(arrivals).chunk(len(weights)))
        return None, None, *gradients


def _takes_addition(weight: Tensor) -> bool:
    return weight.grad is not None and internals.backward_fills_all_gradients()


def _add(weight: Any, gradient: Tensor) -> Tensor | None:
    if not _takes_addition(weight):
        return gradient.to(weight.dtype)
    accumulate(weight.grad, gradient)
    return None


def _add_product(weight: Any, a: Tensor, b: Tensor) -> Tensor | None:
    if not fuses(a):
        return _add(weight, a @ b)
    if not _takes_addition(weight):
        return torch.mm(a, b, out_dtype=weight.dtype)
    torch.addmm(weight.grad, a, b, out_dtype=weight.dtype, out=weight.grad)
    return None
