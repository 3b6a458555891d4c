"""Compiling and recomputing a model one block at a time, without renaming any parameter."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

Recompute = bool | Literal["selective"]


def _keep_attention() -> Any:
    """Attention is the dearest operation to recompute, and its output is no larger than the block's input."""
    aten = torch.ops.aten
    return create_selective_checkpoint_contexts(
        [
            aten._scaled_dot_product_cudnn_attention.default,
            aten._scaled_dot_product_flash_attention.default,
            aten._scaled_dot_product_efficient_attention.default,
            aten._scaled_dot_product_flash_attention_for_cpu.default,
        ]
    )


def _run(block: nn.Module, recompute: Recompute, *args: Any, **kwargs: Any) -> Any:
    forward = type(block).forward
    if recompute == "selective":
        return checkpoint(forward, block, *args, use_reentrant=False, context_fn=_keep_attention, **kwargs)
    if recompute:
        return checkpoint(forward, block, *args, use_reentrant=False, **kwargs)
    return forward(block, *args, **kwargs)


@functools.cache
def _compiled_run() -> Callable[..., Any]:
    # Static shapes: one graph for images and one for video, each shared by all blocks.
    return torch.compile(_run, dynamic=False)


class BlockForward:
    """Stands in for a block's `forward`. Hooks, and FSDP's with them, stay outside the compiled graph."""

    def __init__(self, block: nn.Module, compile: bool, recompute: Recompute) -> None:
        self.block, self.compile, self.recompute = block, compile, recompute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # validation and sampling have many shapes, and too few steps to repay one
            return _run(self.block, False, *args, **kwargs)
        return (_compiled_run() if self.compile else _run)(self.block, self.recompute, *args, **kwargs)
