"""A program takes a run of one frame's tokens, so that the frame's vectors and their gradients stay in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div, dense, power_of_two
from lightning_cosmos.kernels.modulation import EPS

_FORWARD_TOKENS = 4


@triton.jit
def _forward(
    x, shift, scale, update, gate, out, moments, total, tokens, run, eps,
    D: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < D
    offset = tl.load(shift + frame * D + columns, inside, 0.0).to(tl.float32)
    factor = 1 + tl.load(scale + frame * D + columns, inside, 0.0).to(tl.float32)
    if ADD:
        opening = tl.load(gate + frame * D + columns, inside, 0.0).to(tl.float32)
    first = tl.program_id(0) * run
    for token in tl.range(first, tl.minimum(first + run, tokens), num_stages=3 if BLOCK <= 2048 else 1):
        row = frame * tokens + token
        at = row * D + columns
        value = tl.load(x + at, inside, 0.0).to(tl.float32)
        if ADD:  # rounded first, because the backward pass normalises the stored value
            stored = (value + opening * tl.load(update + at, inside, 0.0).to(tl.float32)).to(total.dtype.element_ty)
            tl.store(total + at, stored, inside)
            value = stored.to(tl.float32)
        mean = tl.sum(value) / D
        centred = tl.where(inside, value - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(centred * centred) / D + eps)
        tl.store(out + at, centred * inverse * factor + offset, inside)
        tl.store(moments + 2 * row, mean)
        tl.store(moments + 2 * row + 1, inverse)


@triton.jit
def _backward(
    d_out, d_sum, x, moments, scale, update, gate, partial, d_x, d_update, tokens, run,
    D: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < D
    factor = 1 + tl.load(scale + frame * D + columns, inside, 0.0).to(tl.float32)
    if ADD:
        opening = tl.load(gate + frame * D + columns, inside, 0.0).to(tl.float32)
    d_shift = tl.zeros([BLOCK], tl.float32)
    d_scale = tl.zeros([BLOCK], tl.float32)
    d_gate = tl.zeros([BLOCK], tl.float32)
    first = tl.program_id(0) * run
    for token in tl.range(first, tl.minimum(first + run, tokens), num_stages=3 if BLOCK <= 2048 else 1):
        row = frame * tokens + token
        at = row * D + columns
        inverse = tl.load(moments + 2 * row + 1)
        normalised = (tl.load(x + at, inside, 0.0).to(tl.float32) - tl.load(moments + 2 * row)) * inverse
        incoming = tl.load(d_out + at, inside, 0.0).to(tl.float32)
        d_shift += incoming
        d_scale += incoming * normalised
        incoming *= factor
        gradient = inverse * (incoming - (tl.sum(incoming) + normalised * tl.sum(incoming * normalised)) / D)
        gradient += tl.load(d_sum + at, inside, 0.0).to(tl.float32)
        tl.store(d_x + at, gradient, inside)
        if update is not None:
            d_gate += gradient * tl.load(update + at, inside, 0.0).to(tl.float32)
        if ADD:
            tl.store(d_update + at, gradient * opening, inside)
    sums = partial + (frame * tl.num_programs(0) + tl.program_id(0)) * (2 if update is None else 3) * D + columns
    tl.store(sums, d_shift, inside)
    tl.store(sums + D, d_scale, inside)
    if update is not None:
        tl.store(sums + 2 * D, d_gate, inside)


def _options(x: Tensor, gate: Tensor | None) -> dict[str, int]:
    block = power_of_two(x.shape[-1])
    return {"D": x.shape[-1], "BLOCK": block, "ADD": gate is not None, "num_warps": min(16, max(1, block // 256))}


def forward(inputs: tuple, outputs: list[Tensor]) -> None:
    (x, *_, gate), (B, T, N, _) = inputs, inputs[0].shape
    out, moments, total, *_ = (*outputs, None)
    with torch.cuda.device_of(x):
        grid = (ceil_div(N, _FORWARD_TOKENS), B * T)
        _forward[grid](*dense(inputs), out, moments, total, N, _FORWARD_TOKENS, EPS, **_options(x, gate))


def backward(inputs: tuple, outputs: list[Tensor]) -> None:
    (_, _, x, *_, gate), (partial, d_x, d_update, *_) = inputs, (*outputs, None)
    (B, T, N, _), runs = x.shape, partial.shape[2]
    with torch.cuda.device_of(x):
        _backward[(runs, B * T)](*dense(inputs), partial, d_x, d_update, N, ceil_div(N, runs), **_options(x, gate))
