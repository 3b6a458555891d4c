"""One pass finds the largest magnitude. A second casts a tile at a time, and stores it both ways round."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div

_PEAKS = 512
_TILE = 64


@triton.jit
def _peaks(x, out, count, BLOCK: tl.constexpr, POSITIVE: tl.constexpr):
    """From the end, which was written last and may still be in the cache, to the start, which is read next."""
    peak = tl.zeros([BLOCK], tl.float32)
    blocks = tl.cdiv(count, BLOCK)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = tl.cast(blocks - 1 - block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, at < count, 0.0).to(tl.float32)
        peak = tl.maximum(peak, value if POSITIVE else tl.abs(value))
    tl.store(out + tl.program_id(0), tl.max(peak))


@triton.jit
def _normal(x):
    """The normal distribution and its density, as in `gelu.py`."""
    density = 0.3989422804 * tl.exp2(-0.7213475204 * x * x)
    root = tl.rsqrt(1 + 0.33267 * tl.abs(x))  # squared, it is cheaper than a division
    t = root * root
    tail = density * t * (0.4361836 + t * (-0.1201676 + t * 0.9372980))
    return tl.where(x > 0, 1 - tail, tail), density


@triton.jit
def _activated(x, ACTIVATION: tl.constexpr):
    """Its value and its slope."""
    if ACTIVATION == "gelu":
        below, density = _normal(x)
        value, slope = x * below, below + x * density
    else:
        positive = tl.where(x < 0, 0.0, x)  # keeps a NaN
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def _places(row, column, rows, WIDTH: tl.constexpr):
    return row[:, None] * WIDTH + column[None, :], (row[:, None] < rows) & (column[None, :] < WIDTH)


@triton.jit
def _store_transposed(out, quarters, quad, column, padded, WIDTH: tl.constexpr):
    """Four neighbouring rows make a word of the transpose, as moving single bytes is slow.

    In PTX, because with shifts and ors Triton 3.6 gave wrong bytes on an H100.
    """
    cast: tl.constexpr = "cvt.rn.satfinite." + ("e4m3" if out.dtype.element_ty == tl.float8e4nv else "e5m2") + "x2.f32"
    code: tl.constexpr = "{.reg .b16 a, b; " + cast + " a, $2, $1; " + cast + " b, $4, $3; mov.b32 $0, {a, b};}"
    words = tl.inline_asm_elementwise(code, "=r,r,r,r,r", quarters, tl.uint32, is_pure=True, pack=1)
    at = column[:, None].to(tl.int64) * (padded // 4) + quad[None, :]
    inside = (column[:, None] < WIDTH) & (quad[None, :] < padded // 4)
    tl.store(out.to(tl.pointer_type(tl.uint32)) + at, words.T, inside)


@triton.jit
def _cast(
    x, peaks, by_rows, by_columns, unit, hidden, activated_columns, activated_unit, rows, padded, largest, headroom,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, TRANSPOSE: tl.constexpr, PEAKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (WIDTH + TILE - 1) // TILE
    quad = (tl.program_id(0) // across * (TILE // 4) + tl.arange(0, TILE // 4)).to(tl.int64)
    column = tl.program_id(0) % across * TILE + tl.arange(0, TILE)
    peak = tl.max(tl.load(peaks + tl.arange(0, PEAKS)))
    if ACTIVATION == "relu2":
        if hidden is None:
            peak *= peak
        else:
            peak *= tl.sqrt(tl.load(activated_unit))
    peak = tl.maximum(peak * headroom, 1e-12)
    scaled, activated = (), ()
    for offset in tl.static_range(4):
        at, inside = _places(4 * quad + offset, column, rows, WIDTH)
        value = tl.load(x + at, inside, 0.0).to(tl.float32)
        if hidden is not None:
            again, slope = _activated(tl.load(hidden + at, inside, 0.0).to(tl.float32), ACTIVATION)
            value *= slope
            activated += (again * (1 / tl.load(activated_unit)),)
        elif ACTIVATION != "none":
            value = _activated(value, ACTIVATION)[0]
        scaled += (value * (largest / peak),)
    for offset in tl.static_range(4):  # after all the loads, which could not pass a store
        at, inside = _places(4 * quad + offset, column, rows, WIDTH)
        tl.store(by_rows + at, scaled[offset].to(by_rows.dtype.element_ty), inside)  # saturates, and keeps a NaN
    if TRANSPOSE:
        _store_transposed(by_columns, scaled, quad, column, padded, WIDTH)
        if hidden is not None:
            _store_transposed(activated_columns, activated, quad, column, padded, WIDTH)
    if tl.program_id(0) == 0:
        tl.store(unit, peak / largest)


def cast(
    x: Tensor,
    by_rows: Tensor,
    by_columns: Tensor,
    unit: Tensor,
    activation: str = "none",
    headroom: float = 1.0,
    through: tuple[Tensor | None, ...] = (None, None, None),
) -> None:
    """With `through`, x is the gradient of the activation's output: see `float8.cast_backward`."""
    x, (rows, width), padded = x.contiguous(), x.shape, by_columns.shape[1]
    peaks = x.new_empty(_PEAKS, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _peaks[(_PEAKS,)](x, peaks, rows * width, 4096, activation == "relu2" and through[0] is None, num_warps=8)
        _cast[(ceil_div(max(rows, padded), _TILE) * ceil_div(width, _TILE),)](
            x, peaks, by_rows, by_columns, unit, *through, rows, padded, torch.finfo(by_rows.dtype).max, headroom,
            width, activation, padded > 0, _PEAKS, _TILE,
        )  # fmt: skip
