import torch

from lightning_cosmos.kernels import has_triton


def fuses(tensor: torch.Tensor) -> bool:
    """Whether the network's fused kernels take this activation. Float32 stays on the twins, as the reference."""
    return tensor.dtype in (torch.bfloat16, torch.float16) and _runs_triton(tensor.device)


@torch.compiler.assume_constant_result
def _runs_triton(device: torch.device) -> bool:
    return has_triton(device)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
