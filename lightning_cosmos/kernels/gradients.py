"""The norm and finiteness of many gradients, and their repair, with no wait for an accelerator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_cosmos.kernels.dispatch import has_triton


class TorchGradients:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def measure(self) -> Tensor:
        """Two float64 values: the sum of squares of the finite entries, and a value above 0 if some are not."""
        if self.tensors[0].is_cpu or self.tensors[0].is_mps:  # MPS has no float64
            return torch.tensor(measure_on_host([tensor.cpu() for tensor in self.tensors]), dtype=torch.float64)
        raw = torch.stack([_norm(tensor) for tensor in self.tensors])
        finite = torch.stack([_norm(_zeroed(tensor)) for tensor in self.tensors])
        return torch.stack([finite.dot(finite), (~raw.dot(raw).isfinite()).double()])

    def rescale(self, scale: Tensor, zero_nonfinite: Tensor) -> None:
        """Zero the non-finite entries if `zero_nonfinite` is above 0, then multiply by `scale`, in place."""
        if scale.is_cpu:
            rescale_on_host(self.tensors, scale.item(), zero_nonfinite.item() > 0)
            return
        for tensor in self.tensors:
            tensor.copy_(torch.where(zero_nonfinite > 0, _zeroed(tensor), tensor).double() * scale)


def measure_on_host(tensors: Sequence[Tensor]) -> tuple[float, float]:
    """`TorchGradients.measure` where reading a value costs no wait, so the second pass can be left out."""
    norm = math.hypot(*[_norm(tensor).item() for tensor in tensors])
    if math.isfinite(norm * norm):
        return norm * norm, 0.0
    norm = math.hypot(*[_norm(_zeroed(tensor)).item() for tensor in tensors])
    return norm * norm, 1.0


def rescale_on_host(tensors: Sequence[Tensor], scale: float, zero_nonfinite: bool) -> None:
    for tensor in tensors:
        if zero_nonfinite:
            tensor.nan_to_num_(0.0, 0.0, 0.0)
        if scale < 1e-30:  # float32 would round such a factor to nothing
            tensor.copy_(tensor.cpu().double() * scale)
        elif scale != 1:
            tensor.mul_(scale)


def _zeroed(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64)  # the square of a finite float32 can overflow


def group_gradients(tensors: Sequence[Tensor]) -> list[TorchGradients]:
    """Split real, dense, non-empty tensors into groups that one implementation handles at once."""
    kinds: dict[tuple[int, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.get_device(), tensor.dtype), []).append(tensor)
    groups: list[TorchGradients] = []
    for (_, dtype), members in kinds.items():
        if dtype in (torch.float32, torch.bfloat16, torch.float16) and has_triton(members[0].device):
            from lightning_cosmos.kernels.gradients_triton import TritonGradients

            dense = [tensor for tensor in members if _is_dense(tensor)]
            groups += [TritonGradients(dense)] if dense else []
            members = [tensor for tensor in members if not _is_dense(tensor)] if len(dense) < len(members) else []
        groups += [TorchGradients(members)] if members else []
    return groups


def _is_dense(tensor: Tensor) -> bool:
    """Whether it fills one stretch of memory, in any order of axes (channels-last, for one)."""
    return tensor.is_contiguous() or tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()
