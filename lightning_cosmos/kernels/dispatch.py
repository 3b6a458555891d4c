import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from typing import Any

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


def fuses(tensor: torch.Tensor) -> bool:
    """Whether the network's fused kernels take this activation. Float32 stays on the reference versions."""
    return tensor.dtype in (torch.bfloat16, torch.float16) and _runs_triton(tensor.device)


@torch.compiler.assume_constant_result
def _runs_triton(device: torch.device) -> bool:
    return has_triton(device)


@torch.compiler.assume_constant_result
def is_hopper(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] == 9


def operator(name: str, outputs: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function opaque to the compiler. `outputs` takes the same arguments and makes empty results.

    A block makes dozens of these calls, and with `custom_op`'s checks on each the host falls behind the GPU.
    """

    def register(function: Callable[..., Any]) -> Any:
        qualified = f"lightning_cosmos::{name}"
        torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(qualified, "default", function)
        torch.library.register_fake(qualified, outputs)
        return getattr(torch.ops.lightning_cosmos, name).default

    return register


def launched_by(file: str, launcher: str) -> Callable[[Callable[..., list[torch.Tensor]]], Any]:
    """Turn a function that makes empty results into an operator, which has a Triton launcher fill them."""
    load = functools.cache(lambda: getattr(importlib.import_module(f"lightning_cosmos.kernels.{file}"), launcher))

    def register(outputs: Callable[..., list[torch.Tensor]]) -> Any:
        @functools.wraps(outputs)
        def run(*inputs: Any) -> list[torch.Tensor]:
            load()(inputs, results := outputs(*inputs))
            return results

        return operator(f"{file}_{launcher}", outputs)(run)

    return register


def ceil_div(count: int, size: int) -> int:
    """Triton's own helpers take microseconds on the host."""
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def dense(tensors: tuple) -> tuple:
    return tuple(None if tensor is None else tensor.contiguous() for tensor in tensors)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
