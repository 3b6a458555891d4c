"""Casting a matrix to FP8 with one scale, as torchao's tensorwise recipe does, and multiplying two such matrices.

The GPU multiplies FP8 only along rows, so a matrix that is used both ways is also stored transposed. Around an
activation the scale comes from a bound, so that neither its output nor its gradient ever exists in a wider type.
An activation is "gelu", "relu2" (the squared ReLU) or "none".
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div, has_triton

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
# The steepest slope. That of the squared ReLU grows with the root of its output's unit, and is given for a unit of 1.
_STEEPEST = {"gelu": 1.13, "relu2": 2 * torch.finfo(VALUES).max ** 0.5}
_PADDING = 128  # products need multiples of 16, and whole cache lines are faster


class Float8(NamedTuple):
    """`by_rows * unit` is the matrix. `by_columns` is its transpose, with zeros added to each row, or is empty."""

    by_rows: Tensor
    by_columns: Tensor
    unit: Tensor


def padded(rows: int) -> int:
    return ceil_div(rows, _PADDING) * _PADDING


def empty(x: Tensor, dtype: torch.dtype, columns: int) -> Float8:
    by_columns = x.new_empty((x.shape[1], columns), dtype=dtype)
    return Float8(x.new_empty(x.shape, dtype=dtype), by_columns, x.new_empty((), dtype=torch.float32))


def _scaled_by_torchao(value: Tensor, peak: Tensor, dtype: torch.dtype, columns: int) -> Float8:
    from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

    scale = amax_to_scale(peak, dtype)
    by_rows = to_fp8_saturated(value * scale, dtype).contiguous()
    by_columns = F.pad(by_rows.view(torch.uint8).T, (0, columns - len(value))).contiguous().view(dtype)
    return Float8(by_rows, by_columns, 1 / scale)


def cast_torch(x: Tensor, dtype: torch.dtype, columns: int, activation: str = "none") -> Float8:
    x = F.relu(x.float()).square() if activation == "relu2" else x.float()
    return _scaled_by_torchao(F.gelu(x) if activation == "gelu" else x, x.abs().max(), dtype, columns)


def cast(x: Tensor, dtype: torch.dtype, columns: int, activation: str = "none") -> Float8:
    """x, after the activation. The transpose is `columns` wide: 0 leaves it out."""
    if not has_triton(x.device):
        return cast_torch(x, dtype, columns, activation)
    from lightning_cosmos.kernels import float8_triton

    result = empty(x, dtype, columns)
    float8_triton.cast(x, *result, activation)
    return result


def cast_backward_torch(d_out: Tensor, x: Tensor, unit: Tensor, columns: int, activation: str) -> tuple[Float8, Tensor]:
    d_out, x, steepest = d_out.float(), x.float(), _STEEPEST[activation] * (unit.sqrt() if activation == "relu2" else 1)
    d_x = torch.ops.aten.gelu_backward(d_out, x) if activation == "gelu" else 2 * F.relu(x) * d_out
    gradient = _scaled_by_torchao(d_x, d_out.abs().max() * steepest, GRADIENTS, columns)
    return gradient, cast_torch(x, VALUES, columns, activation).by_columns


def cast_backward(d_out: Tensor, x: Tensor, unit: Tensor, columns: int, activation: str) -> tuple[Float8, Tensor]:
    """The gradient of x, and its activation transposed in the forward `unit`: free to make here, so none is kept."""
    if not has_triton(x.device):
        return cast_backward_torch(d_out, x, unit, columns, activation)
    from lightning_cosmos.kernels import float8_triton

    gradient, again = empty(d_out, GRADIENTS, columns), x.new_empty((x.shape[1], columns), dtype=VALUES)
    float8_triton.cast(d_out, *gradient, activation, _STEEPEST[activation], (x.contiguous(), again, unit))
    return gradient, again


def multiply(a: Tensor, a_unit: Tensor, b: Tensor, b_unit: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """a @ b.T. `fast` adds up with fewer bits. Off a GPU this is emulated."""
    if not a.is_cuda:
        with torch.autocast(a.device.type, enabled=False):
            return (a.float() @ b.float().T * (a_unit * b_unit)).to(dtype)
    recipe = F.ScalingType.TensorWise
    return F.scaled_mm(a, b.T, a_unit, recipe, b_unit, recipe, output_dtype=dtype, use_fast_accum=fast)
