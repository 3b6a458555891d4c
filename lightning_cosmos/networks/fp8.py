"""Linear layers whose three matrix products run in FP8. Weights and their gradients keep their precision.

As in torchao's default recipe, each tensor is scaled by its own present peak: inputs and weights to E4M3, gradients to
E5M2. Nothing is remembered between steps, so there is nothing to checkpoint.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_cosmos.kernels import float8
from lightning_cosmos.kernels.dispatch import operator
from lightning_cosmos.kernels.float8 import Float8

ALIGNMENT = 16  # of both dimensions of a weight
_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def _weight_outputs(weight: Tensor) -> list[Tensor]:
    return list(float8.empty_float8(weight, _VALUES, weight.shape[0]))


@operator("float8_weight", _weight_outputs)
def _cast_weight(weight: Tensor) -> list[Tensor]:
    return list(float8.cast(weight, _VALUES, weight.shape[0]))


def _forward_outputs(x: Tensor, weight: Tensor, weight_unit: Tensor, gelu: bool, columns: int) -> list[Tensor]:
    return [x.new_empty((x.shape[0], weight.shape[0])), *float8.empty_float8(x, _VALUES, columns)[1:]]


@operator("float8_linear", _forward_outputs)
def _forward(x: Tensor, weight: Tensor, weight_unit: Tensor, gelu: bool, columns: int) -> list[Tensor]:
    by_rows, by_columns, unit = float8.cast(x, _VALUES, columns, gelu)
    return [float8.multiply(by_rows, unit, weight, weight_unit, x.dtype, fast=True), by_columns, unit]


def _backward_outputs(
    d_out: Tensor, slope_at: Tensor | None, saved: list[Tensor], for_input: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    (rows, outputs), (inputs, columns) = d_out.shape, saved[0].shape
    d_x = d_out.new_empty((rows, inputs) if for_input else 0)
    return d_x, d_out.new_empty((outputs, inputs) if columns else 0, dtype=dtype)


@operator("float8_linear_backward", _backward_outputs)
def _backward(
    d_out: Tensor, slope_at: Tensor | None, saved: list[Tensor], for_input: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and, in `dtype`, of the weight. One that is not needed is empty."""
    x, x_unit, weight, weight_unit = saved
    rows, columns, unit = float8.cast(d_out, _GRADIENTS, x.shape[1], slope_at=slope_at)
    d_x = float8.multiply(rows, unit, weight, weight_unit, d_out.dtype, fast=True) if for_input else d_out.new_empty(0)
    if not x.shape[1]:
        return d_x, d_out.new_empty(0, dtype=dtype)
    return d_x, float8.multiply(columns, unit, x, x_unit, dtype, fast=False)  # a sum over all tokens is too long for it


def cast_weight(weight: Tensor) -> Float8:
    return Float8(*_cast_weight(weight.detach()))


class Float8Layers(torch.autograd.Function):
    """One linear layer on (tokens, width), or two with a GELU between them.

    Each layer is four arguments: the weight, which only receives the gradient, and the fields of its `Float8`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *layers: Tensor) -> Tensor:
        saved, ctx.dtypes = [], [weight.dtype for weight in layers[::4]]
        for start in range(0, len(layers), 4):
            weight, by_rows, by_columns, unit = layers[start : start + 4]
            if start:
                saved.append(x)
            columns = float8.padded(x.shape[0]) if weight.requires_grad else 0
            x, *kept = _forward(x, by_rows, unit, start > 0, columns)
            saved += [*kept, by_columns, unit]
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = list(ctx.saved_tensors), ctx.needs_input_grad
        hidden, rest = None, ()
        if len(ctx.dtypes) == 2:
            d_out, d_weight = _backward(d_out, None, saved[5:], True, ctx.dtypes[1])
            hidden, rest = saved[4], (d_weight if needed[5] else None, None, None, None)
        d_x, d_weight = _backward(d_out, hidden, saved[:4], needed[0], ctx.dtypes[0])
        return d_x if needed[0] else None, d_weight if needed[1] else None, None, None, None, *rest
