"""Linear layers whose three matrix products run in FP8. Weights and their gradients keep their precision.

As in torchao's default recipe, each tensor is scaled by its own present peak: inputs and weights to E4M3, gradients to
E5M2. Nothing is remembered between steps, so there is nothing to checkpoint.

The functions take (tokens, width), and each weight as four arguments: the weight itself, which only receives the
gradient, and the fields of its `Float8`. In the operators, a gradient that is not needed is an empty tensor.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_cosmos.errors import optional_import, require
from lightning_cosmos.kernels import float8
from lightning_cosmos.kernels.dispatch import has_triton, operator
from lightning_cosmos.kernels.float8 import GRADIENTS, VALUES, Float8

_ALIGNMENT = 16  # of both dimensions of a weight


def layers_for_float8(blocks: Iterable[Any], device: torch.device, remedy: str = "Use bfloat16.") -> list[nn.Linear]:
    """Of `StackedBlock`s. Off a GPU the arithmetic is emulated, which is slow and only good for trying a config."""
    is_able = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
    require(is_able, f"FP8 needs a GPU of compute capability 8.9 or more, such as an H100. {remedy}")
    if not has_triton(device):
        optional_import("torchao.float8", "fp8")
    # The other products are too small to repay their casts.
    large = [layers for b in blocks for name, layers in b.stacks().items() if name not in b.SMALL + b.ON_TEXT]
    aligned = [layer for layers in large for layer in layers if math.gcd(*layer.weight.shape) % _ALIGNMENT == 0]
    require(aligned, f"FP8 needs a network whose widths are multiples of 16. {remedy}")
    return aligned


@operator("float8_weight", lambda weight: list(float8.empty(weight, VALUES, weight.shape[0])))
def _cast_weight(weight: Tensor) -> list[Tensor]:
    return list(float8.cast(weight, VALUES, weight.shape[0]))


def cast_weight(weight: Tensor) -> Float8:
    return Float8(*_cast_weight(weight.detach()))


def _forward_outputs(x: Tensor, weight: Tensor, weight_unit: Tensor, activation: str, columns: int) -> list[Tensor]:
    return [x.new_empty((x.shape[0], weight.shape[0])), *float8.empty(x, VALUES, columns)[1:]]


@operator("float8_linear", _forward_outputs)
def _forward(x: Tensor, weight: Tensor, weight_unit: Tensor, activation: str, columns: int) -> list[Tensor]:
    by_rows, by_columns, unit = float8.cast(x, VALUES, columns, activation)
    return [float8.multiply(by_rows, unit, weight, weight_unit, x.dtype, fast=True), by_columns, unit]


def _input_gradient(d_out: Float8, weight: list[Tensor], dtype: torch.dtype, needed: bool = True) -> Tensor:
    if not needed:
        return d_out.unit.new_empty(0, dtype=dtype)
    return float8.multiply(d_out.by_rows, d_out.unit, weight[0], weight[1], dtype, fast=True)


def _weight_gradient(d_out: Float8, x: list[Tensor], dtype: torch.dtype) -> Tensor:
    if not x[0].shape[1]:
        return d_out.unit.new_empty(0, dtype=dtype)
    return float8.multiply(d_out.by_columns, d_out.unit, x[0], x[1], dtype, fast=False)  # a long sum, over all tokens


def _gradient_outputs(
    d_out: Tensor, x: Tensor, weights: list[Tensor], needed: bool, dtype: torch.dtype
) -> list[Tensor]:
    d_x = d_out.new_empty((d_out.shape[0], x.shape[0]) if needed else 0)
    return [d_x, *(d_out.new_empty(weight.T.shape if x.shape[1] else 0, dtype=dtype) for weight in weights)]


@operator("float8_linear_backward", lambda d_out, x, weight, *rest: _gradient_outputs(d_out, x[0], weight[:1], *rest))
def _backward(d_out: Tensor, x: list[Tensor], weight: list[Tensor], needed: bool, dtype: torch.dtype) -> list[Tensor]:
    """`x` and `weight` are each a transpose and its unit."""
    cast = float8.cast(d_out, GRADIENTS, x[0].shape[1])
    return [_input_gradient(cast, weight, d_out.dtype, needed), _weight_gradient(cast, x, dtype)]


@operator(
    "float8_feed_forward_backward",
    lambda d_out, x, hidden, activation, both, *rest: _gradient_outputs(d_out, x[0], both[::2], *rest),
)
def _feed_forward_backward(
    d_out: Tensor,
    x: list[Tensor],
    hidden: list[Tensor],
    activation: str,
    weights: list[Tensor],
    needed: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """`hidden` is the activation's input, and the unit of its output."""
    columns = x[0].shape[1]
    cast = float8.cast(d_out, GRADIENTS, columns)
    d_activated = _input_gradient(cast, weights[2:], d_out.dtype)
    d_hidden, activated = float8.cast_backward(d_activated, hidden[0], hidden[1], columns, activation)
    d_x = _input_gradient(d_hidden, weights[:2], d_out.dtype, needed)
    return [d_x, _weight_gradient(d_hidden, x, dtype), _weight_gradient(cast, [activated, hidden[1]], dtype)]


def _only_needed(ctx: Any, d_x: Tensor, *d_weights: Tensor) -> tuple[Tensor | None, ...]:
    gradients = [d_x, *(each for d_weight in d_weights for each in (d_weight, None, None, None))]
    return tuple(gradients[index] if needed else None for index, needed in enumerate(ctx.needs_input_grad))


class Float8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, by_rows: Tensor, by_columns: Tensor, unit: Tensor) -> Tensor:
        out, *kept = _forward(x, by_rows, unit, "none", float8.padded(x.shape[0]) if weight.requires_grad else 0)
        ctx.save_for_backward(*kept, by_columns, unit)
        ctx.dtype = weight.dtype
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        return _only_needed(ctx, *_backward(d_out, saved[:2], saved[2:], ctx.needs_input_grad[0], ctx.dtype))


class Float8FeedForward(torch.autograd.Function):
    """Two layers. The last argument names the activation between them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *layers: Any) -> Tensor:
        up, up_rows, up_columns, up_unit, down, down_rows, down_columns, down_unit, activation = layers
        columns = float8.padded(x.shape[0]) if up.requires_grad or down.requires_grad else 0
        hidden, *kept = _forward(x, up_rows, up_unit, "none", columns)
        out, _, activated_unit = _forward(hidden, down_rows, down_unit, activation, 0)
        ctx.save_for_backward(*kept, hidden, activated_unit, up_columns, up_unit, down_columns, down_unit)
        ctx.dtype, ctx.activation = up.dtype, activation
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = list(ctx.saved_tensors), ctx.needs_input_grad[0]
        gradients = _feed_forward_backward(d_out, saved[:2], saved[2:4], ctx.activation, saved[4:], needed, ctx.dtype)
        return _only_needed(ctx, *gradients)
