"""A program takes a run of tokens. A token is two tiles, the halves of every head that the rotation mixes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div, dense, power_of_two
from lightning_cosmos.kernels.head_norm import TOKENS_PER_PROGRAM


@triton.jit
def _halves(pointers, inside, HALF: tl.constexpr):
    return tl.load(pointers, inside, 0.0).to(tl.float32), tl.load(pointers + HALF, inside, 0.0).to(tl.float32)


@triton.jit
def _inverse_rms(first, second, eps, HALF: tl.constexpr):
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)


@triton.jit
def _forward(
    packed, weight, rope, out, tokens, eps, PART: tl.constexpr, PARTS: tl.constexpr, RUN: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    heads, channels = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    inside, tile = (heads < HEADS) & (channels < HALF), heads * 2 * HALF + channels
    weight_1, weight_2 = _halves(weight + PART * 2 * HALF + channels, channels < HALF, HALF)
    start = tl.program_id(0) * RUN
    for token in tl.range(start, tl.minimum(start + RUN, tokens), num_stages=3):
        row = tl.program_id(1).to(tl.int64) * tokens + token
        first, second = _halves(packed + (row * PARTS + PART) * HEADS * 2 * HALF + tile, inside, HALF)
        inverse = _inverse_rms(first, second, eps, HALF)
        first, second = first * inverse * weight_1, second * inverse * weight_2
        if rope is not None:
            cos, sin = _halves(rope + token * 2 * HALF + channels, channels < HALF, HALF)
            first, second = first * cos - second * sin, second * cos + first * sin
        tl.store(out + row * HEADS * 2 * HALF + tile, first, inside)
        tl.store(out + row * HEADS * 2 * HALF + tile + HALF, second, inside)


@triton.jit
def _backward(
    d_part, batch_stride, token_stride, head_stride, packed, weight, rope, d_packed, partial, tokens, eps,
    NORMALISED: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr, RUN: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    heads, channels = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    inside, tile = (heads < HEADS) & (channels < HALF), heads * 2 * HALF + channels
    sample = tl.program_id(1).to(tl.int64)
    if NORMALISED:
        weight_1, weight_2 = _halves(weight + PART * 2 * HALF + channels, channels < HALF, HALF)
    d_weight_1 = tl.zeros([HEAD_BLOCK, HALF_BLOCK], tl.float32)
    d_weight_2 = tl.zeros([HEAD_BLOCK, HALF_BLOCK], tl.float32)
    start = tl.program_id(0) * RUN
    for token in tl.range(start, tl.minimum(start + RUN, tokens), num_stages=3):
        at = ((sample * tokens + token) * PARTS + PART) * HEADS * 2 * HALF + tile
        incoming = d_part + sample * batch_stride + token * token_stride + heads * head_stride + channels
        d_1, d_2 = _halves(incoming, inside, HALF)
        if NORMALISED:
            if rope is not None:
                cos, sin = _halves(rope + token * 2 * HALF + channels, channels < HALF, HALF)
                d_1, d_2 = d_1 * cos + d_2 * sin, d_2 * cos - d_1 * sin
            first, second = _halves(packed + at, inside, HALF)
            inverse = _inverse_rms(first, second, eps, HALF)
            first, second = first * inverse, second * inverse
            d_weight_1 += d_1 * first
            d_weight_2 += d_2 * second
            d_1, d_2 = d_1 * weight_1, d_2 * weight_2
            along = tl.sum(d_1 * first + d_2 * second, 1, keep_dims=True) / (2 * HALF)
            d_1, d_2 = inverse * (d_1 - first * along), inverse * (d_2 - second * along)
        tl.store(d_packed + at, d_1, inside)
        tl.store(d_packed + at + HALF, d_2, inside)
    if NORMALISED:
        program = (PART * tl.num_programs(1) + sample) * tl.num_programs(0) + tl.program_id(0)
        sums = partial + program * 2 * HALF + channels
        tl.store(sums, tl.sum(d_weight_1, 0, keep_dims=True), channels < HALF)
        tl.store(sums + HALF, tl.sum(d_weight_2, 0, keep_dims=True), channels < HALF)


def _launch(packed: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    (B, S, P, H, E), run = packed.shape, TOKENS_PER_PROGRAM
    heads, half = power_of_two(H), power_of_two(E // 2)
    sizes = {"PARTS": P, "RUN": run, "HEADS": H, "HALF": E // 2, "HEAD_BLOCK": heads, "HALF_BLOCK": half}
    return (ceil_div(S, run), B), {**sizes, "num_warps": min(16, max(1, heads * half // 256))}


def forward(inputs: tuple, outputs: list[Tensor]) -> None:
    (grid, options), inputs, eps = _launch(inputs[0]), dense(inputs[:3]), inputs[3]
    with torch.cuda.device_of(inputs[0]):
        for part, out in enumerate(outputs):
            _forward[grid](*inputs, out, out.shape[1], eps, PART=part, **options)


def backward(inputs: tuple, outputs: list[Tensor]) -> None:
    d_parts, packed, weights, rope, eps = inputs
    (grid, options), rest = _launch(packed), (*dense((packed, weights, rope)), *outputs)
    with torch.cuda.device_of(packed):
        for part, d_part in enumerate(d_parts):
            d_part = d_part if d_part.stride(3) == 1 else d_part.contiguous()  # attention chooses the other strides
            kind = {"PART": part, "NORMALISED": part < len(weights)}
            _backward[grid](d_part, *d_part.stride()[:3], *rest, packed.shape[1], eps, **kind, **options)
