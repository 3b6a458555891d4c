"""A gated residual add, LayerNorm and per-frame modulation, in one pass over the tokens each way.

Tokens are (B, T, N, D); `shift`, `scale` and `gate` are (B, T, D).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels.dispatch import fuses, launched_by, wide

EPS = 1e-6


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    if fuses(x) and not torch.is_grad_enabled() and not torch.compiler.is_compiling():  # one pass, in float32 inside
        return torch.addcmul(x, gate.unsqueeze(2), update, out=torch.empty_like(x))
    return (wide(x) + gate.unsqueeze(2) * update).to(x.dtype)


def add_and_modulate_torch(
    x: Tensor, shift: Tensor, scale: Tensor, update: Tensor | None = None, gate: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if update is not None and gate is not None:
        x = add_gated(x, update, gate)
    normalised = F.layer_norm(wide(x), x.shape[-1:], eps=EPS)
    return x, (normalised * (1 + scale.unsqueeze(2)) + shift.unsqueeze(2)).to(x.dtype)


def add_and_modulate(
    x: Tensor, shift: Tensor, scale: Tensor, update: Tensor | None = None, gate: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """x' = x + gate * update, and LayerNorm(x') * (1 + scale) + shift."""
    if not fuses(x):
        return add_and_modulate_torch(x, shift, scale, update, gate)
    return FusedModulation.apply(x, shift, scale, update, gate)


@launched_by("modulation_triton", "forward")
def _forward(x: Tensor, shift: Tensor, scale: Tensor, update: Tensor | None, gate: Tensor | None) -> list[Tensor]:
    moments = x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)
    return [x.new_empty(x.shape), moments, *([] if update is None else [x.new_empty(x.shape)])]


@launched_by("modulation_triton", "backward")
def _backward(
    d_out: Tensor, d_sum: Tensor, x: Tensor, moments: Tensor, scale: Tensor, update: Tensor | None, gate: Tensor | None
) -> list[Tensor]:
    # A frame's tokens are split so that there are about two programs for each multiprocessor of a large GPU.
    B, T, N, D = x.shape
    partial = x.new_empty((B, T, min(N, max(1, 264 // (B * T))), 2 if update is None else 3, D), dtype=torch.float32)
    return [partial, x.new_empty(x.shape), *([] if gate is None else [x.new_empty(x.shape)])]


class FusedModulation(torch.autograd.Function):
    """x passes through even with no update, so that its two gradients are added inside the kernel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shift: Tensor, scale: Tensor, update: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, moments, *total = _forward(x, shift, scale, update, gate)
        for_gate = update if gate is not None and gate.requires_grad else None  # under LoRA, gates are frozen
        ctx.save_for_backward(total[0] if total else x, moments, scale, for_gate, gate)
        return total[0] if total else x.view_as(x), out

    @staticmethod
    def backward(ctx: Any, d_sum: Tensor, d_out: Tensor) -> tuple[Tensor | None, ...]:
        partial, d_x, *d_update = _backward(d_out, d_sum, *ctx.saved_tensors)
        d_shift, d_scale, *d_gate = partial.sum(2).unbind(2)
        return d_x, d_shift, d_scale, d_update[0] if d_update else None, d_gate[0] if d_gate else None
