"""One pass finds the largest magnitude. A second casts a tile at a time, and stores it both ways round."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div

_PEAKS = 512
_PEAK_TUNING = (4096, 8)  # elements and warps
_CAST_TUNING = (64, 64, 4)  # rows, columns and warps


@triton.jit
def _peaks(x, out, count, BLOCK: tl.constexpr):
    """From the end, which was written last and may still be in the cache, to the start, which is read next."""
    peak = tl.zeros([BLOCK], tl.float32)
    blocks = tl.cdiv(count, BLOCK)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = tl.cast(blocks - 1 - block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        peak = tl.maximum(peak, tl.abs(tl.load(x + at, at < count, 0.0).to(tl.float32)))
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
def _places(row, column, rows, WIDTH: tl.constexpr):
    return row[:, None] * WIDTH + column[None, :], (row[:, None] < rows) & (column[None, :] < WIDTH)


@triton.jit
def _packed(values, DTYPE: tl.constexpr):
    """Four tiles cast to FP8, as the bytes of one tile of words. With shifts, Triton 3.6 got wrong bytes on an H100."""
    cast: tl.constexpr = " cvt.rn.satfinite.e4m3x2.f32 " if tl.float8e4nv == DTYPE else " cvt.rn.satfinite.e5m2x2.f32 "
    code: tl.constexpr = "{.reg .b16 a, b;" + cast + "a, $2, $1;" + cast + "b, $4, $3; mov.b32 $0, {a, b};}"
    return tl.inline_asm_elementwise(code, "=r,r,r,r,r", values, tl.uint32, is_pure=True, pack=1)


@triton.jit
def _cast(
    x, slope_at, peaks, by_rows, by_columns, unit, rows, padded, largest, headroom,
    WIDTH: tl.constexpr, GELU: tl.constexpr, PEAKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    quad = (tl.program_id(0) // across * (ROWS // 4) + tl.arange(0, ROWS // 4)).to(tl.int64)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    peak = tl.maximum(tl.max(tl.load(peaks + tl.arange(0, PEAKS))) * headroom, 1e-12)
    scaled = ()
    for offset in tl.static_range(4):  # four neighbouring rows make a word of the transpose; single bytes are slow
        at, inside = _places(4 * quad + offset, column, rows, WIDTH)
        value = tl.load(x + at, inside, 0.0).to(tl.float32)
        if GELU:
            value *= _normal(value)[0]
        if slope_at is not None:
            point = tl.load(slope_at + at, inside, 0.0).to(tl.float32)
            below, density = _normal(point)
            value *= below + point * density
        scaled += (value * (largest / peak),)
    for offset in tl.static_range(4):  # after all the loads, which could not pass a store
        at, inside = _places(4 * quad + offset, column, rows, WIDTH)
        tl.store(by_rows + at, scaled[offset].to(by_rows.dtype.element_ty), inside)  # saturates, and keeps a NaN
    if by_columns is not None:
        at = column[:, None].to(tl.int64) * (padded // 4) + quad[None, :]
        inside = (column[:, None] < WIDTH) & (quad[None, :] < padded // 4)
        tl.store(by_columns.to(tl.pointer_type(tl.uint32)) + at, _packed(scaled, by_rows.dtype.element_ty).T, inside)
    if tl.program_id(0) == 0:
        tl.store(unit, peak / largest)


def cast(
    x: Tensor,
    gelu: bool,
    slope_at: Tensor | None,
    headroom: float,
    by_rows: Tensor,
    by_columns: Tensor,
    unit: Tensor,
) -> None:
    x, slope_at = x.contiguous(), None if slope_at is None else slope_at.contiguous()
    (rows, width), (tile_rows, tile_columns, warps) = x.shape, _CAST_TUNING
    padded = by_columns.shape[1]
    peaks = x.new_empty(_PEAKS, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _peaks[(_PEAKS,)](x, peaks, x.numel(), _PEAK_TUNING[0], num_warps=_PEAK_TUNING[1])
        _cast[(ceil_div(max(rows, padded), tile_rows) * ceil_div(width, tile_columns),)](
            x, slope_at, peaks, by_rows, by_columns if padded else None, unit, rows, padded,
            torch.finfo(by_rows.dtype).max, headroom, width, gelu, _PEAKS, tile_rows, tile_columns, num_warps=warps,
        )  # fmt: skip
