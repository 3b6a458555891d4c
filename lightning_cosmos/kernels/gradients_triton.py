"""One launch over all gradients of a dtype: each program finds its chunk through a table of addresses."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lightning_cosmos.kernels.gradients import TorchGradients

_CHUNK = 8192
_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _locate(addresses, chunks, index, DTYPE: tl.constexpr, CHUNK: tl.constexpr, ALIGNED: tl.constexpr):
    tensor = tl.load(chunks + 3 * index)
    start = tl.load(chunks + 3 * index + 1).to(tl.int64) * CHUNK
    length = tl.load(chunks + 3 * index + 2)
    pointer = tl.load(addresses + tensor).to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer + tl.arange(0, CHUNK), length


@triton.jit
def _measure(addresses, chunks, out, DTYPE: tl.constexpr, CHUNK: tl.constexpr, ALIGNED: tl.constexpr):
    index = tl.program_id(0)
    pointers, length = _locate(addresses, chunks, index, DTYPE, CHUNK, ALIGNED)
    if length == CHUNK:  # without a mask the loads are 16 bytes wide
        x = tl.load(pointers).to(tl.float32)
    else:
        x = tl.load(pointers, mask=tl.arange(0, CHUNK) < length, other=0.0).to(tl.float32)
    total = tl.sum(x * x)
    squares = total.to(tl.float64)
    nonfinite = 0.0
    if not ((total > 1e-30) & (total < 1e38)):  # rare: a NaN, an Inf, or squares that leave float32's range
        finite = tl.abs(x) < float("inf")
        x = tl.where(finite, x, 0.0)
        peak = tl.minimum(tl.maximum(tl.max(tl.abs(x)), 1e-30), 1e30)
        x = x * (1.0 / peak)
        squares = tl.sum(x * x).to(tl.float64) * peak.to(tl.float64) * peak.to(tl.float64)
        nonfinite = tl.sum(tl.where(finite, 0.0, 1.0))
    tl.store(out + index, squares)
    tl.store(out + tl.num_programs(0) + index, nonfinite)


@triton.jit
def _rescale(
    addresses, chunks, count, scale, zero_nonfinite, DTYPE: tl.constexpr, CHUNK: tl.constexpr, ALIGNED: tl.constexpr
):
    factor = tl.load(scale)
    clean = tl.load(zero_nonfinite) > 0
    if (factor != 1.0) | clean:
        # A factor too small for float32 is applied in two halves.
        first = tl.where(factor < 1e-30, tl.sqrt(factor), 1.0)
        second = (factor / first).to(tl.float32)
        for index in range(tl.program_id(0), count, tl.num_programs(0)):
            pointers, length = _locate(addresses, chunks, index, DTYPE, CHUNK, ALIGNED)
            inside = tl.arange(0, CHUNK) < length
            if length == CHUNK:
                x = tl.load(pointers).to(tl.float32)
            else:
                x = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
            x = tl.where(clean & ~(tl.abs(x) < float("inf")), 0.0, x) * first.to(tl.float32) * second
            if length == CHUNK:
                tl.store(pointers, x.to(DTYPE))
            else:
                tl.store(pointers, x.to(DTYPE), mask=inside)


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    host = torch.from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


@functools.lru_cache(maxsize=256)
def _chunk_table(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """A row for each chunk: its tensor, its number within the tensor, and its length."""
    elements = np.array(sizes)
    counts = -(-elements // _CHUNK)
    tensor = np.repeat(np.arange(len(sizes)), counts)
    number = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    length = np.minimum(elements[tensor] - number * _CHUNK, _CHUNK)
    return _upload(np.stack([tensor, number, length], axis=1).astype(np.int32), device)


class TritonGradients(TorchGradients):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors  # keeps the addresses valid
        self.device = tensors[0].device
        addresses = np.array([tensor.data_ptr() for tensor in tensors], dtype=np.int64)
        self.addresses = _upload(addresses, self.device)
        self.chunks = _chunk_table(tuple(tensor.numel() for tensor in tensors), self.device)
        self.options = {"DTYPE": _TYPES[tensors[0].dtype], "CHUNK": _CHUNK, "ALIGNED": not (addresses % 16).any()}

    def measure(self) -> Tensor:
        partial = torch.empty(2, len(self.chunks), dtype=torch.float64, device=self.device)
        with torch.cuda.device_of(self.chunks):
            _measure[(len(self.chunks),)](self.addresses, self.chunks, partial, **self.options, num_warps=8)
        return partial.sum(1)

    def rescale(self, scale: Tensor, zero_nonfinite: Tensor) -> None:
        # Few programs that loop, so that the launch is nearly free when there is nothing to rewrite.
        count = len(self.chunks)
        arguments = (self.addresses, self.chunks, count, scale.to(self.device), zero_nonfinite.to(self.device))
        with torch.cuda.device_of(self.chunks):
            _rescale[(min(count, 16384),)](*arguments, **self.options, num_warps=8)
