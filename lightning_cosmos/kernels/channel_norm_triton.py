"""A program takes a tile of whole pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_cosmos.kernels.channel_norm import SMALLEST_NORM, Sum
from lightning_cosmos.kernels.dispatch import ceil_div, power_of_two

_TILE = 4096


@triton.jit
def _forward(
    x, bias, residual, gain, total, out, pixels, clip_stride, smallest,
    C: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    clip, channels = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside, tile = (rows < pixels) & (channels < C), rows * C + channels
    at = clip * pixels * C + tile
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + channels, channels < C, 0.0)
    if residual is not None:
        value += tl.load(residual + at, inside, 0.0).to(tl.float32)
    if total is not None:
        tl.store(total + at, value, inside)
    if gain is not None:
        length = tl.maximum(tl.sqrt(tl.sum(value * value, 1, keep_dims=True)), smallest)
        value *= (1 / length) * tl.load(gain + channels, channels < C, 0.0)
        value /= 1 + tl.exp(-value)
    if out is not None:
        tl.store(out + clip * clip_stride + tile, value, inside)


def forward(terms: Sum, gain: Tensor | None, total: Tensor | None, out: Tensor | None) -> None:
    (B, T, H, W, C), block = terms.x.shape, power_of_two(terms.x.shape[-1])
    rows, stride = max(1, _TILE // block), 0 if out is None else out.stride(0)
    with torch.cuda.device_of(terms.x):
        grid = (ceil_div(T * H * W, rows), B)
        _forward[grid](*terms, gain, total, out, T * H * W, stride, SMALLEST_NORM, C, block, rows)
