"""Triton kernels, each beside its plain PyTorch twin. The twin serves other devices and is the test oracle."""

import functools
import importlib.util
import os
import shutil

import torch


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Triton needs a recent NVIDIA card, and a C compiler for its launcher."""
    return (
        device.type == "cuda"
        and importlib.util.find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    )
