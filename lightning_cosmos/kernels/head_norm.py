"""QK-norm and the rotary embedding, on the packed output of a projection, in one pass each way.

`packed` is (B, S, P, H, E): P of query, key and value, with H heads of width E. The first len(weights) parts are
RMS-normalised per head and rotated; the others pass through. `rope` is (S, 2, E / 2): cosines and sines.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div, fuses, launched_by, wide

EPS = 1e-5
TOKENS_PER_PROGRAM = 4


def rotate(x_BSHE: Tensor, rope: Tensor) -> Tensor:
    (cos, sin), (first, second) = rope.chunk(2, dim=1), x_BSHE.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def normalise_heads_torch(packed: Tensor, weights: Tensor, rope: Tensor | None, eps: float = EPS) -> tuple[Tensor, ...]:
    parts = list(packed.unbind(2))
    for index, weight in enumerate(weights):
        x = wide(parts[index])
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
        parts[index] = (x if rope is None else rotate(x, rope)).to(packed.dtype)
    return tuple(parts)


def normalise_heads(
    packed: Tensor, weights: Tensor, rope: Tensor | None = None, eps: float = EPS
) -> tuple[Tensor, ...]:
    """The P parts, each (B, S, H, E)."""
    return (FusedHeadNorm.apply if fuses(packed) else normalise_heads_torch)(packed, weights, rope, eps)


@launched_by("head_norm_triton", "forward")
def _forward(packed: Tensor, weights: Tensor, rope: Tensor | None, eps: float) -> list[Tensor]:
    B, S, _, H, E = packed.shape
    return [packed.new_empty((B, S, H, E)) for _ in range(weights.shape[0])]


@launched_by("head_norm_triton", "backward")
def _backward(d_parts: list[Tensor], packed: Tensor, weights: Tensor, rope: Tensor | None, eps: float) -> list[Tensor]:
    programs = packed.shape[0] * ceil_div(packed.shape[1], TOKENS_PER_PROGRAM)
    partial = packed.new_empty((weights.shape[0], programs, weights.shape[1]), dtype=torch.float32)
    return [packed.new_empty(packed.shape), partial]


class FusedHeadNorm(torch.autograd.Function):
    """The backward pass writes all parts' gradients straight into one packed tensor."""

    @staticmethod
    def forward(ctx: Any, packed: Tensor, weights: Tensor, rope: Tensor | None, eps: float) -> tuple[Tensor, ...]:
        ctx.save_for_backward(packed, weights, rope)
        ctx.eps = eps
        rest = [packed.select(2, index) for index in range(weights.shape[0], packed.shape[2])]
        return *_forward(packed, weights, rope, eps), *rest

    @staticmethod
    def backward(ctx: Any, *d_parts: Tensor) -> tuple[Tensor | None, ...]:
        d_packed, partial = _backward(list(d_parts), *ctx.saved_tensors, ctx.eps)
        return d_packed, partial.sum(1), None, None
