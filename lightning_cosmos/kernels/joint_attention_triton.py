"""The text's part of an online softmax (Dao 2023), after the tokens' part. Tiles of padding are never read."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lightning_cosmos.kernels.cross_attention import TILE
from lightning_cosmos.kernels.cross_attention_triton import LN_2, load_tile, store_tile, tiled
from lightning_cosmos.kernels.dispatch import ceil_div


@triton.jit
def _rows(sample, head, first, tokens, TILE: tl.constexpr):
    """Where a tile's queries have their statistics, and which of them exist."""
    queries = first + tl.arange(0, TILE)
    return (sample * tl.num_programs(1) + head).to(tl.int64) * tokens + queries, queries < tokens


@triton.jit
def _scores(q, k, scale, start, length, TILE: tl.constexpr):
    """In units of log 2."""
    return tl.where(start + tl.arange(0, TILE)[None, :] < length, tl.dot(q, k.T) * (scale / LN_2), -float("inf"))


@triton.jit
def _forward(queries, keys, values, lengths, out, log_sums, tokens, scale, SHARE: tl.constexpr, TILE: tl.constexpr):
    first, head, sample = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    rows, inside = _rows(sample, head, first, tokens, TILE)
    q, length = load_tile(queries, sample, first, head), tl.load(lengths + sample)
    # All of the tokens together count as one key, with their log-sum as its score and their result as its value.
    peak = tl.load(log_sums + rows, inside, 0.0) / LN_2
    total = tl.zeros([TILE], tl.float32) + 1
    attended = load_tile(out, sample, first, head).to(tl.float32)
    for start in range(0, length, TILE):
        scores = _scores(q, load_tile(keys, sample, start, head // SHARE), scale, start, length, TILE)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        v = load_tile(values, sample, start, head // SHARE)
        attended = tl.dot(weights.to(q.dtype), v, attended * shrink[:, None])
    store_tile(out, sample, first, head, attended * (1 / total)[:, None])
    tl.store(log_sums + rows, (peak + tl.log2(total)) * LN_2, inside)


@triton.jit
def _query_backward(
    d_out, queries, keys, values, lengths, log_sums, deltas, out, d_queries, tokens, scale,
    SHARE: tl.constexpr, E: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    first, head, sample = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    rows, inside = _rows(sample, head, first, tokens, TILE)
    q, incoming = load_tile(queries, sample, first, head), load_tile(d_out, sample, first, head)
    delta = tl.sum(incoming.to(tl.float32) * load_tile(out, sample, first, head).to(tl.float32), 1)
    tl.store(deltas + rows, delta, inside)
    log_sum, length = tl.load(log_sums + rows, inside, 0.0) / LN_2, tl.load(lengths + sample)
    gradient = tl.zeros([TILE, E], tl.float32)
    for start in range(0, length, TILE):
        k = load_tile(keys, sample, start, head // SHARE)
        weights = tl.exp2(_scores(q, k, scale, start, length, TILE) - log_sum[:, None])
        d_scores = weights * (tl.dot(incoming, load_tile(values, sample, start, head // SHARE).T) - delta[:, None])
        gradient = tl.dot(d_scores.to(q.dtype), k, gradient)
    from_tokens = load_tile(d_queries, sample, first, head).to(tl.float32)
    store_tile(d_queries, sample, first, head, from_tokens + gradient * scale)


@triton.jit
def _key_backward(
    d_out, queries, keys, values, lengths, log_sums, deltas, d_keys, tokens, scale,
    SHARE: tl.constexpr, E: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """For each head of the queries on its own."""
    first, head, sample = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    k, v = load_tile(keys, sample, first, head // SHARE), load_tile(values, sample, first, head // SHARE)
    length, gradient = tl.load(lengths + sample), tl.zeros([TILE, E], tl.float32)
    for start in range(0, tl.where(first < length, tokens, 0), TILE):
        rows, inside = _rows(sample, head, start, tokens, TILE)
        q, incoming = load_tile(queries, sample, start, head), load_tile(d_out, sample, start, head)
        weights = tl.exp2((tl.dot(k, q.T) * scale - tl.load(log_sums + rows, inside, 0.0)[None, :]) / LN_2)
        d_scores = weights * (tl.dot(v, incoming.T) - tl.load(deltas + rows, inside, 0.0)[None, :])
        gradient = tl.dot(d_scores.to(q.dtype), q, gradient)
    real = first + tl.arange(0, TILE)[:, None] < length
    store_tile(d_keys, sample, first, head, tl.where(real, gradient * scale, 0.0))


def _text(tensor: Tensor) -> TensorDescriptor:
    """A block's text is a slice of all blocks', which needs no copy."""
    return tiled(tensor if tensor.stride()[2:] == (tensor.shape[3], 1) else tensor.contiguous())


def forward(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, out: Tensor, log_sums: Tensor) -> None:
    """`out` and `log_sums` hold the tokens' part, and are updated."""
    B, S, H, E = q.shape
    arguments = (tiled(q), _text(k), _text(v), lengths, tiled(out), log_sums, S, E**-0.5)
    with torch.cuda.device_of(q):
        _forward[(ceil_div(S, TILE), H, B)](*arguments, H // k.shape[2], TILE, num_stages=3)


def backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    out: Tensor,
    log_sums: Tensor,
    d_q: Tensor,
    for_keys: bool,
) -> list[Tensor]:
    """Adds to `d_q`, and returns the keys' gradient if it is wanted."""
    (B, S, H, E), (_, L, G, _) = q.shape, k.shape
    known = (tiled(d_out), tiled(q), _text(k), _text(v), lengths, log_sums, torch.empty_like(log_sums))
    sizes = (S, E**-0.5, H // G, E, TILE)
    with torch.cuda.device_of(q):
        _query_backward[(ceil_div(S, TILE), H, B)](*known, tiled(out), tiled(d_q), *sizes, num_stages=2)
        if not for_keys:
            return []
        by_head = k.new_empty((B, L, H, E), dtype=torch.float32)
        _key_backward[(ceil_div(L, TILE), H, B)](*known, tiled(by_head), *sizes, num_stages=2)
    return [by_head.unflatten(2, (G, -1)).sum(3).to(k.dtype)]
