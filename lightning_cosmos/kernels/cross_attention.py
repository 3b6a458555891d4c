"""Attention from RMS-normalised queries to text, skipping the text's padding.

Queries are (B, S, H, E), and keys and values (B, L, H, E). From `lengths` (B,) on, a sample's keys and values are zeros
that need no gradient. They still take their share of the softmax, as they did when the released models were trained.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div, fuses, is_hopper, launched_by, operator
from lightning_cosmos.kernels.head_norm import normalise_heads

TILE = 64  # of queries and of keys: the fastest of a sweep on an H100


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def attend_to_text_torch(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    (normalised,) = normalise_heads(q.unsqueeze(2), q.new_ones(1, q.shape[-1]))
    return attend(normalised, k, v)


def attend_to_text(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
    if fuses(q) and is_hopper(q.device) and q.shape[-1] in (64, 128):
        return FusedCrossAttention.apply(q, k, v, lengths)
    return attend_to_text_torch(q, k, v, lengths)


def text_lengths(text_BLE: Tensor) -> Tensor:
    """The tokens before the zeros at the end, or all of them if the text is being trained."""
    places = torch.arange(1, text_BLE.shape[1] + 1, device=text_BLE.device, dtype=torch.int32)
    return (places * (text_BLE.any(-1) | text_BLE.requires_grad)).amax(1)


@launched_by("cross_attention_triton", "forward")
def _forward(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> list[Tensor]:
    B, S, H, _ = q.shape
    return [q.new_empty(q.shape), q.new_empty((2, B, H, ceil_div(S, TILE) * TILE), dtype=torch.float32)]


@operator("cross_attention_backward", lambda _, out, q, k, v, *rest: [x.new_empty(x.shape) for x in (q, k, v)])
def _backward(
    d_out: Tensor, out: Tensor, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, statistics: Tensor
) -> list[Tensor]:
    from lightning_cosmos.kernels.cross_attention_triton import backward

    return backward(d_out.contiguous(), out, q, k, v, lengths, statistics)


class FusedCrossAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        out, statistics = _forward(q, k, v, lengths)
        ctx.save_for_backward(out, q, k, v, lengths, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(d_out, *ctx.saved_tensors), None
