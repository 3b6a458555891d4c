"""Tiled attention with an online softmax (Dao 2023). Queries stay as projected: their norm scales a row of scores.

With few keys, the queries' gradient is cheaper in a pass of its own than through atomic adds in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lightning_cosmos.kernels.cross_attention import TILE
from lightning_cosmos.kernels.dispatch import ceil_div
from lightning_cosmos.kernels.head_norm import EPS

LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def load_tile(tokens, sample, start, head):
    tile = tokens.load([sample, start, head * tokens.block_shape[2]])
    return tile.reshape(tokens.block_shape[1], tokens.block_shape[2])


@triton.jit
def store_tile(tokens, sample, start, head, tile):
    tokens.store([sample, start, head * tokens.block_shape[2]], tile.to(tokens.dtype).reshape(tokens.block_shape))


@triton.jit
def _rows(sample, head, first, padded, TILE: tl.constexpr):
    """Where a tile's queries have their statistics."""
    return (sample * tl.num_programs(1) + head).to(tl.int64) * padded + first + tl.arange(0, TILE)


@triton.jit
def _scores(q, k, factor, start, L: tl.constexpr, TILE: tl.constexpr):
    """In units of log 2."""
    scores = tl.dot(q, k.T) * factor[:, None]
    if L % TILE != 0:
        scores = tl.where(start + tl.arange(0, TILE)[None, :] < L, scores, -float("inf"))
    return scores


@triton.jit
def _forward(
    queries, keys, values, lengths, out, factors, log_sums, padded, eps,
    L: tl.constexpr, E: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    first, head, sample = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    q = load_tile(queries, sample, first, head)
    wide = q.to(tl.float32)
    factor = tl.rsqrt(tl.sum(wide * wide, 1) + E * eps) / LN_2  # the RMS norm and 1 / sqrt(E) in one
    end = tl.cdiv(tl.load(lengths + sample), TILE) * TILE
    skipped = tl.maximum(L - end, 0)  # each has a score of 0 and a value of 0
    peak = tl.zeros([TILE], tl.float32) + tl.where(skipped > 0, 0.0, -float("inf"))
    total = tl.zeros([TILE], tl.float32) + skipped
    attended = tl.zeros([TILE, E], tl.float32)
    for start in range(0, end, TILE):
        scores = _scores(q, load_tile(keys, sample, start, head), factor, start, L, TILE)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        attended = tl.dot(weights.to(q.dtype), load_tile(values, sample, start, head), attended * shrink[:, None])
    store_tile(out, sample, first, head, attended * (1 / total)[:, None])
    rows = _rows(sample, head, first, padded, TILE)
    tl.store(factors + rows, factor)
    tl.store(log_sums + rows, peak + tl.log2(total))


@triton.jit
def _query_backward(
    d_out, queries, keys, values, lengths, factors, log_sums, deltas, out, d_queries, padded,
    L: tl.constexpr, E: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    first, head, sample = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    rows = _rows(sample, head, first, padded, TILE)
    q, incoming = load_tile(queries, sample, first, head), load_tile(d_out, sample, first, head)
    delta = tl.sum(incoming.to(tl.float32) * load_tile(out, sample, first, head).to(tl.float32), 1)
    tl.store(deltas + rows, delta)
    factor, log_sum = tl.load(factors + rows), tl.load(log_sums + rows)
    gradient = tl.zeros([TILE, E], tl.float32)
    for start in range(0, tl.load(lengths + sample), TILE):
        k = load_tile(keys, sample, start, head)
        weights = tl.exp2(_scores(q, k, factor, start, L, TILE) - log_sum[:, None])
        d_scores = weights * (tl.dot(incoming, load_tile(values, sample, start, head).T) - delta[:, None])
        gradient = tl.dot(d_scores.to(q.dtype), k, gradient)
    inverse = (factor * LN_2)[:, None]
    unit = q.to(tl.float32) * inverse
    store_tile(d_queries, sample, first, head, inverse * (gradient - unit * tl.sum(gradient * unit, 1, keep_dims=True)))


@triton.jit
def _key_backward(
    d_out, queries, keys, values, lengths, factors, log_sums, deltas, d_keys, d_values, padded, run,
    L: tl.constexpr, E: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    tiles: tl.constexpr = (L + TILE - 1) // TILE
    first, part = tl.program_id(0) % tiles * TILE, tl.program_id(0) // tiles
    head, sample = tl.program_id(1), tl.program_id(2)
    k, v = load_tile(keys, sample, first, head), load_tile(values, sample, first, head)
    d_k, d_v = tl.zeros([TILE, E], tl.float32), tl.zeros([TILE, E], tl.float32)
    length = tl.load(lengths + sample)
    for start in range(part * run, tl.where(first < length, tl.minimum((part + 1) * run, padded), 0), TILE):
        rows = _rows(sample, head, tl.multiple_of(start, TILE), padded, TILE)
        q, incoming = load_tile(queries, sample, start, head), load_tile(d_out, sample, start, head)
        factor = tl.load(factors + rows)[None, :]
        weights = tl.exp2(tl.dot(k, q.T) * factor - tl.load(log_sums + rows)[None, :])
        d_v = tl.dot(weights.to(q.dtype), incoming, d_v)
        d_scores = weights * (tl.dot(v, incoming.T) - tl.load(deltas + rows)[None, :])
        d_k = tl.dot((d_scores * factor).to(q.dtype), q, d_k)
    real = first + tl.arange(0, TILE)[:, None] < length
    store_tile(d_keys, part * tl.num_programs(2) + sample, first, head, tl.where(real, d_k * LN_2, 0.0))
    store_tile(d_values, part * tl.num_programs(2) + sample, first, head, tl.where(real, d_v, 0.0))


def tiled(tensor: Tensor) -> TensorDescriptor:
    """Reads past a sample's last token give zeros, and writes there are dropped."""
    B, S, H, E = tensor.shape
    strides = [max(stride, H * E) for stride in tensor.stride()[:2]]  # an axis of length 1 can have any
    return TensorDescriptor(tensor, [B, S, H * E], [*strides, 1], [1, TILE, E])


def forward(inputs: tuple, outputs: list[Tensor]) -> None:
    (q, k, v, lengths), (out, statistics) = inputs, outputs
    (B, L, H, E), padded = k.shape, statistics.shape[3]
    arguments = (*map(tiled, (q, k, v)), lengths, tiled(out), *statistics.unbind(), padded, EPS)
    with torch.cuda.device_of(q):
        _forward[(padded // TILE, H, B)](*arguments, L, E, TILE, num_stages=3)


def backward(
    d_out: Tensor, out: Tensor, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, statistics: Tensor
) -> list[Tensor]:
    (B, L, H, E), padded = k.shape, statistics.shape[3]
    known = (*map(tiled, (d_out, q, k, v)), lengths, *statistics.unbind(), statistics.new_empty((B, H, padded)))
    d_q = q.new_empty(q.shape)
    # One long clip has too few keys to fill the GPU, so its queries are split and the parts added up.
    key_tiles = ceil_div(L, TILE)
    parts = max(1, min(1056 // (key_tiles * H * B), padded // 1024))
    sums = [k.new_empty((parts * B, L, H, E), dtype=k.dtype if parts == 1 else torch.float32) for _ in "kv"]
    run, sizes = ceil_div(padded, parts * TILE) * TILE, (L, E, TILE)
    with torch.cuda.device_of(q):
        _query_backward[(padded // TILE, H, B)](*known, tiled(out), tiled(d_q), padded, *sizes, num_stages=2)
        _key_backward[(key_tiles * parts, H, B)](*known, *map(tiled, sums), padded, run, *sizes, num_stages=2)
    return [d_q, *(part if parts == 1 else part.unflatten(0, (parts, B)).sum(0).to(k.dtype) for part in sums)]
