"""Adding a 16-bit gradient to its float32 total. torch's kernel for mixed types reads one value at a time."""

import torch
from torch import Tensor

from lightning_cosmos.kernels.dispatch import fuses


def accumulate(total: Tensor, term: Tensor) -> None:
    if not (fuses(term) and total.is_contiguous() and term.is_contiguous()):
        total.add_(term)
        return
    from lightning_cosmos.kernels import accumulate_triton

    accumulate_triton.add(total, term)
    torch.autograd.graph.increment_version(total)
