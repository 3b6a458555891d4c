"""Casting a matrix to FP8 with one scale, as torchao's tensorwise recipe does, and multiplying two such matrices.

The GPU multiplies FP8 only along rows, so a matrix that is used both ways is also stored transposed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels import has_triton
from lightning_cosmos.kernels.dispatch import ceil_div

GELU_SLOPE_BOUND = 1.13
_PADDING = 128  # products need multiples of 16, and whole cache lines are faster


class Float8(NamedTuple):
    """`by_rows * unit` is the matrix. `by_columns` is its transpose, with zeros added to each row, or is empty."""

    by_rows: Tensor
    by_columns: Tensor
    unit: Tensor


def padded(rows: int) -> int:
    return ceil_div(rows, _PADDING) * _PADDING


def empty_float8(x: Tensor, dtype: torch.dtype, columns: int) -> Float8:
    by_columns = x.new_empty((x.shape[1], columns), dtype=dtype)
    return Float8(x.new_empty(x.shape, dtype=dtype), by_columns, x.new_empty((), dtype=torch.float32))


def cast_torch(
    x: Tensor, dtype: torch.dtype, columns: int, gelu: bool = False, slope_at: Tensor | None = None
) -> Float8:
    from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

    value, peak = x.float(), x.abs().max().float()
    if gelu:
        value = F.gelu(value)
    if slope_at is not None:
        value, peak = torch.ops.aten.gelu_backward(value, slope_at.float()), peak * GELU_SLOPE_BOUND
    scale = amax_to_scale(peak, dtype)
    by_rows = to_fp8_saturated(value * scale, dtype).contiguous()
    by_columns = F.pad(by_rows.view(torch.uint8).T, (0, columns - len(x))).contiguous().view(dtype)
    return Float8(by_rows, by_columns, 1 / scale)


def cast(x: Tensor, dtype: torch.dtype, columns: int, gelu: bool = False, slope_at: Tensor | None = None) -> Float8:
    """x, or GELU(x), or x times GELU's slope at `slope_at`. The transpose is `columns` wide: 0 leaves it out.

    The scale comes from x alone, which bounds the other two, so that these never exist in a wider type.
    """
    if not has_triton(x.device):
        return cast_torch(x, dtype, columns, gelu, slope_at)
    from lightning_cosmos.kernels import float8_triton

    result = empty_float8(x, dtype, columns)
    float8_triton.cast(x, gelu, slope_at, 1.0 if slope_at is None else GELU_SLOPE_BOUND, *result)
    return result


def multiply(a: Tensor, a_unit: Tensor, b: Tensor, b_unit: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """a @ b.T. `fast` adds up with fewer bits. Off a GPU this is emulated."""
    if not a.is_cuda:
        with torch.autocast(a.device.type, enabled=False):
            return (a.float() @ b.float().T * (a_unit * b_unit)).to(dtype)
    recipe = F.ScalingType.TensorWise  # type: ignore[attr-defined]
    return F.scaled_mm(a, b.T, a_unit, recipe, b_unit, recipe, output_dtype=dtype, use_fast_accum=fast)
