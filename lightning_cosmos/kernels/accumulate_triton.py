import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_cosmos.kernels.dispatch import ceil_div

_BLOCK = 1024


@triton.jit
def _add(total, term, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(total + at, tl.load(total + at, inside) + tl.load(term + at, inside).to(tl.float32), inside)


def add(total: Tensor, term: Tensor) -> None:
    with torch.cuda.device_of(total):
        _add[(ceil_div(total.numel(), _BLOCK),)](total, term, total.numel(), _BLOCK)
