"""All that lies between two convolutions of a VAE, in one pass: bias, residual, RMS norm and SiLU. Forward only.

Activations are (B, T, H, W, C).
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos.kernels.dispatch import has_triton, wide

SMALLEST_NORM = 1e-12


class Sum(NamedTuple):
    """A convolution's output, with the bias and the residual still to be added."""

    x: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None


def add_and_activate_torch(terms: Sum, gain: Tensor | None, total: Tensor | None, out: Tensor | None) -> None:
    value = wide(terms.x) if terms.bias is None else terms.x + terms.bias
    value = value if terms.residual is None else value + terms.residual
    if total is not None:
        total.copy_(value)
    if out is not None:
        out.copy_(value if gain is None else F.silu(F.normalize(value, dim=-1, eps=SMALLEST_NORM).mul_(gain), True))


def add_and_activate(terms: Sum, gain: Tensor | None, total: Tensor | None, out: Tensor | None) -> None:
    """`total` gets the sum, and may be `terms.x` itself. `out` gets SiLU(gain * sum / |sum|), or with no gain the sum.

    All are contiguous, except that `out` may be some frames of longer clips.
    """
    if not has_triton(terms.x.device):
        return add_and_activate_torch(terms, gain, total, out)
    from lightning_cosmos.kernels import channel_norm_triton

    return channel_norm_triton.forward(terms, gain, total, out)
