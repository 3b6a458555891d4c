"""The weights of one or more layers, stacked and ready to multiply with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.errors import require
from lightning_cosmos.kernels.float8 import Float8
from lightning_cosmos.networks.fast.float8_layers import Float8FeedForward, Float8Linear, cast_weight
from lightning_cosmos.parallel.context import UNSPLIT, Split

_SIDES = ("lora_A", "lora_B")


class Matrix(NamedTuple):
    """`weight` takes the gradient, and is also what multiplies unless there is a `float8`.

    With `factors` it takes none. Those two receive the output's gradient and the input in place of gradients of their
    own, so that `WorkingWeights` can multiply them straight into the weights' gradients.

    `adapters` are the stacked `lora_A` and `lora_B` weights of those layers that have them.
    """

    weight: Tensor
    float8: Float8 | None = None
    factors: tuple[Tensor, Tensor] | None = None
    adapters: tuple[Tensor, Tensor] | None = None

    def times(self, x: Tensor) -> Tensor:
        if self.float8 is not None:
            return in_float8(x, self)
        if self.factors is not None:
            return _DeferredProduct.apply(x.flatten(0, -2), self.weight, *self.factors).unflatten(0, x.shape[:-1])
        return F.linear(x, self.weight.to(x.dtype))


class Shortcuts(NamedTuple):
    """What the caller knows that lets blocks skip work.

    Args:
        unread_frames: So many leading frames of the output go unread. The last block gives zeros for them.
        twins: The batch's halves differ only in their text, which the first self-attention has not seen yet.
        split: Other ranks compute the tokens that the input lacks.
    """

    unread_frames: int = 0
    twins: bool = False
    split: Split = UNSPLIT

    def of_block(self, index: int, count: int) -> dict[str, Any]:
        first = {"twins": True} if self.twins and index == 0 else {}
        last = {"unread_frames": self.unread_frames} if self.unread_frames and index == count - 1 else {}
        return first | last | ({"split": self.split} if self.split.ranks > 1 else {})


NO_SHORTCUTS = Shortcuts()


class StackedBlock(nn.Module):
    """A block that multiplies with its layers' weights itself, and so can take them rounded or in FP8.

    It is called as `block(x, text, *conditions, matrices=None)`, with a `Matrix` for each of its `stacks`.
    """

    SMALL: tuple[str, ...] = ()  # stacks that are not multiplied with every token,
    ON_TEXT: tuple[str, ...] = ()  # those that are multiplied with the text's,
    ON_UNREAD: tuple[str, ...] = ()  # and those that also the tokens of unread frames need
    JOINS_TEXT = False  # its one attention has the text's keys beside the tokens' own

    def stacks(self) -> dict[str, list[Any]]:
        """All layers but adapters, in the groups that are used as one larger matrix."""
        raise NotImplementedError

    def all_stacks(self) -> dict[str, list[Any]]:
        """With the adapters of each stack as two more."""
        stacks = self.stacks()
        adapters = {f"{name}.{side}": adapters_of(layers, side) for name, layers in stacks.items() for side in _SIDES}
        return stacks | {name: layers for name, layers in adapters.items() if layers}

    def own_text(self, text: Tensor) -> Tensor:
        """Its part of a text that has one for each block."""
        return text

    def read_text(self, text: Tensor, matrices: dict[str, Matrix]) -> Any:
        """All that depends on the text alone. `forward` takes it in place of the text."""
        return self.own_text(text)


def adapters_of(layers: Sequence[nn.Module], side: str) -> list[nn.Linear]:
    """peft's layers have these names too, for dicts."""
    found = [getattr(layer, side, None) for layer in layers]  # the compiler trips over `:=` in a recomputed block
    return [adapter for adapter in found if isinstance(adapter, nn.Linear)]


def with_adapters(matrices: dict[str, Matrix]) -> dict[str, Matrix]:
    """From a `Matrix` for each of `all_stacks` to one for each of `stacks`."""
    joined = {name: matrix for name, matrix in matrices.items() if "." not in name}
    for name in joined:
        if f"{name}.lora_A" in matrices:
            down, up = (matrices[f"{name}.{side}"].weight for side in _SIDES)
            joined[name] = joined[name]._replace(adapters=(down, up))
    return joined


def stack(layers: Sequence[nn.Linear]) -> Tensor:
    return torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight


def wants_float8(layers: Sequence[nn.Linear]) -> bool:
    return getattr(layers[0], "fp8", False)


def matrix_of(layers: Sequence[nn.Linear]) -> Matrix:
    weight = stack(layers)
    float8 = cast_weight(weight) if wants_float8(layers) and torch.is_grad_enabled() else None
    down, up = (adapters_of(layers, side) if torch.compiler.is_compiling() else [] for side in _SIDES)
    is_one_rank = len({layer.out_features for layer in down}) == 1
    return Matrix(weight, float8, adapters=(stack(down), stack(up)) if is_one_rank else None)


def in_float8(x: Tensor, *matrices: Matrix, activation: str = "gelu") -> Tensor:
    """x through one matrix, or through two with the activation between them."""
    inputs = [x.flatten(0, -2), *(tensor for matrix in matrices for tensor in (matrix.weight, *(matrix.float8 or ())))]
    output = Float8Linear.apply(*inputs) if len(matrices) == 1 else Float8FeedForward.apply(*inputs, activation)
    return output.unflatten(0, x.shape[:-1])


class _DeferredProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, takes_gradient: Tensor, takes_input: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        require(not torch.is_grad_enabled(), "Second derivatives need `compile` and `cuda_graphs` turned off.")
        x, weight = ctx.saved_tensors
        return d_out @ weight if ctx.needs_input_grad[0] else None, None, d_out, x
