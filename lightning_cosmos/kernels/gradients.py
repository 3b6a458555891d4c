"""The norm and finiteness of many gradients, and their repair, with no wait for an accelerator."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from lightning_cosmos.kernels import has_triton


class GradientGroup(Protocol):
    def measure(self) -> Tensor:
        """Two float64 values: the sum of squares of the finite entries, and a value above 0 if some are not."""

    def rescale(self, scale: Tensor, zero_nonfinite: Tensor) -> None:
        """Zero the non-finite entries if `zero_nonfinite` is above 0, then multiply by `scale`, in place."""


class TorchGradients:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def measure(self) -> Tensor:
        tensors = [tensor.cpu() if tensor.is_mps else tensor for tensor in self.tensors]  # MPS has no float64
        raw = _sum_of_squares(tensors)
        if raw.is_cpu and math.isfinite(raw.item()):
            return torch.stack([raw, raw.new_zeros(())])
        finite = _sum_of_squares(tensors, mask=True)
        return torch.stack([finite, (~raw.isfinite()).double()])

    def rescale(self, scale: Tensor, zero_nonfinite: Tensor) -> None:
        if not scale.is_cpu:
            for tensor in self.tensors:
                cleaned = torch.where(zero_nonfinite > 0, tensor.nan_to_num(0.0, 0.0, 0.0), tensor)
                tensor.copy_(cleaned.double() * scale)
            return
        if zero_nonfinite.item() > 0:
            for tensor in self.tensors:
                tensor.nan_to_num_(0.0, 0.0, 0.0)
        self.multiply(scale.item())

    def multiply(self, factor: float) -> None:
        if factor < 1e-30:  # float32 would round such a factor to nothing
            for tensor in self.tensors:
                tensor.copy_((tensor.cpu() if tensor.is_mps else tensor).double() * factor)
        elif factor != 1:
            for tensor in self.tensors:
                tensor.mul_(factor)


def _sum_of_squares(tensors: Sequence[Tensor], mask: bool = False) -> Tensor:
    # In float64, because the square of a finite float32 can overflow.
    norms = [
        torch.linalg.vector_norm(tensor.nan_to_num(0.0, 0.0, 0.0) if mask else tensor, dtype=torch.float64)
        for tensor in tensors
    ]
    stacked = torch.stack(norms)
    return stacked.dot(stacked)


def group_gradients(tensors: Sequence[Tensor]) -> list[GradientGroup]:
    """Split real, dense, non-empty tensors into groups that one implementation handles at once."""
    kinds: dict[tuple[int, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.get_device(), tensor.dtype), []).append(tensor)
    groups: list[GradientGroup] = []
    for (_, dtype), members in kinds.items():
        if dtype in (torch.float32, torch.bfloat16, torch.float16) and has_triton(members[0].device):
            from lightning_cosmos.kernels.gradients_triton import TritonGradients

            strided = [tensor for tensor in members if not tensor.is_contiguous() and not _is_dense(tensor)]
            if strided:
                groups.append(TorchGradients(strided))
                members = [tensor for tensor in members if _is_dense(tensor)]
            if members:
                groups.append(TritonGradients(members))
        else:
            groups.append(TorchGradients(members))
    return groups


def _is_dense(tensor: Tensor) -> bool:
    """Whether it fills one stretch of memory, in any order of axes (channels-last, for one)."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
