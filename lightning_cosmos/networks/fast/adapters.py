"""A frozen matrix and its LoRA adapters as one product, which spares a pass over the tokens for each sum."""

from typing import Any

import torch
from torch import Tensor

from lightning_cosmos.errors import require
from lightning_cosmos.kernels import float8
from lightning_cosmos.kernels.dispatch import operator


@operator("adapted_product", lambda x, weight, *rest: x.new_empty((x.shape[0], weight.shape[0])))
def _product(x: Tensor, weight: Tensor, unit: Tensor | None, low: Tensor, up: Tensor, is_gradient: bool) -> Tensor:
    """x @ weight.T + low @ up.T. With a `unit`, the weight is in FP8."""
    if unit is None:
        return (low @ up.T).addmm_(x, weight.T)
    cast = float8.cast(x, float8.GRADIENTS if is_gradient else float8.VALUES, 0)
    return float8.multiply(cast.by_rows, cast.unit, weight, unit, x.dtype, fast=True).addmm_(low, up.T)


class AdaptedProduct(torch.autograd.Function):
    """x is (tokens, width). The matrix comes by rows and by columns, as in `Float8`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor, up: Tensor, by_rows: Tensor, by_columns: Tensor, unit: Tensor | None
    ) -> Tensor:
        low = x @ down.T
        ctx.save_for_backward(x, low, down, up, by_columns, unit)
        return _product(x, by_rows, unit, low, up, False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        require(not torch.is_grad_enabled(), "Second derivatives need `compile` and `cuda_graphs` turned off.")
        x, low, down, up, by_columns, unit = ctx.saved_tensors
        d_low = d_out @ up
        d_x = _product(d_out, by_columns, unit, d_low, down.T, True) if ctx.needs_input_grad[0] else None
        return d_x, d_low.T @ x, d_out.T @ low, None, None, None
