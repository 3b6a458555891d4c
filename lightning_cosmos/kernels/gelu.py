"""GELU for compiled 16-bit activations. With erf, its backward pass is bound by arithmetic instead of memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels.dispatch import fuses


def gelu(x: Tensor) -> Tensor:
    return ApproximateGelu.apply(x) if fuses(x) and torch.compiler.is_compiling() else F.gelu(x)


def _normal(x: Tensor) -> tuple[Tensor, Tensor]:
    """The normal distribution and its density, by Abramowitz and Stegun 26.2.16: right to 1e-5."""
    density = 0.3989422804 * torch.exp(-0.5 * x * x)
    t = 1 / (1 + 0.33267 * x.abs())
    tail = density * t * (0.4361836 + t * (-0.1201676 + t * 0.9372980))
    return torch.where(x > 0, 1 - tail, tail), density


class ApproximateGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return (x * _normal(x.float())[0]).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        below, density = _normal(x.float())
        return (d_out * (below + x * density)).to(x.dtype)
