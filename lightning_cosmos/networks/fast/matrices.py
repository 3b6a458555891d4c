"""The weights of one or more layers, stacked and ready to multiply with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_cosmos.errors import require
from lightning_cosmos.kernels.float8 import Float8
from lightning_cosmos.networks.fast.float8_layers import Float8FeedForward, Float8Linear, cast_weight


class Matrix(NamedTuple):
    """`weight` takes the gradient, and is also what multiplies unless there is a `float8`.

    With `factors` it takes none. Those two receive the output's gradient and the input in place of gradients of their
    own, so that `WorkingWeights` can multiply them straight into the weights' gradients.
    """

    weight: Tensor
    float8: Float8 | None = None
    factors: tuple[Tensor, Tensor] | None = None

    def times(self, x: Tensor) -> Tensor:
        if self.float8 is not None:
            return in_float8(x, self)
        if self.factors is not None:
            return _DeferredProduct.apply(x.flatten(0, -2), self.weight, *self.factors).unflatten(0, x.shape[:-1])
        return F.linear(x, self.weight.to(x.dtype))


class StackedBlock(nn.Module):
    """A block that multiplies with its layers' weights itself, and so can take them rounded or in FP8.

    It is called as `block(x, text, *conditions, matrices=None)`, with a `Matrix` for each of its `stacks`.
    """

    SMALL: tuple[str, ...] = ()  # stacks that are not multiplied with every token,
    ON_TEXT: tuple[str, ...] = ()  # and those that are multiplied with the text's

    def stacks(self) -> dict[str, list[Any]]:
        """All layers but adapters, in the groups that are used as one larger matrix."""
        raise NotImplementedError


def stack(layers: Sequence[nn.Linear]) -> Tensor:
    return torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight


def wants_float8(layers: Sequence[nn.Linear]) -> bool:
    return getattr(layers[0], "fp8", False)


def matrix_of(layers: Sequence[nn.Linear]) -> Matrix:
    weight = stack(layers)
    return Matrix(weight, cast_weight(weight) if wants_float8(layers) and torch.is_grad_enabled() else None)


def in_float8(x: Tensor, *matrices: Matrix) -> Tensor:
    """x through one matrix, or through two with a GELU between them."""
    layers = [tensor for matrix in matrices for tensor in (matrix.weight, *(matrix.float8 or ()))]
    function = Float8Linear if len(matrices) == 1 else Float8FeedForward
    return function.apply(x.flatten(0, -2), *layers).unflatten(0, x.shape[:-1])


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
