"""Compiling and recomputing a model one block at a time, without renaming any parameter."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_cosmos.networks.fast.compiling import compiled
from lightning_cosmos.networks.fast.memory_plan import MemoryPlan

Recompute = bool | Literal["selective", "auto"]

_ATTENTION = ("cudnn_attention", "flash_attention", "efficient_attention", "flash_attention_for_cpu")


def _keep_self_attention(joins_text: bool, context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """On long clips it is the dearest operation to recompute, and its output is no larger than the block's input."""
    is_attention = str(operator) in {f"aten._scaled_dot_product_{name}.default" for name in _ATTENTION}
    keep = is_attention and (joins_text or args[0].shape[-2] == args[1].shape[-2])
    keep = keep or str(operator) == "lightning_cosmos.joint_attention.default"
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_keep_self_attention, False))


def _joint_contexts() -> Any:
    return create_selective_checkpoint_contexts(functools.partial(_keep_self_attention, True))


def _run(block: nn.Module, selective: bool, *args: Any, **kwargs: Any) -> Any:
    forward = type(block).forward
    if selective:
        contexts = _joint_contexts if getattr(block, "JOINS_TEXT", False) else _selective_contexts
        return checkpoint(forward, block, *args, use_reentrant=False, context_fn=contexts, **kwargs)
    return forward(block, *args, **kwargs)


@functools.cache
def _compiled_run() -> Callable[..., Any]:
    return compiled(_run)


def compiled_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _compiled_run()(block, False, *args, **kwargs)


class BlockForward:
    """Stands in for a block's `forward`. Hooks, and FSDP's with them, stay outside the compiled graph."""

    def __init__(self, block: nn.Module, compile: bool, recompute: Recompute, index: int) -> None:
        self.block, self.compile, self.recompute, self.index = block, compile, recompute, index
        self.plan: MemoryPlan | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # validation has many shapes, and too few steps to repay one
            return _run(self.block, False, *args, **kwargs)
        run = _compiled_run() if self.compile else _run
        mode = self.recompute
        if self.plan is not None:
            trial = functools.partial(run, self.block, False, *args, **kwargs)
            mode = self.plan.mode(self.index, self.block, (args, kwargs), trial)
        if mode is True:  # outside the graph: inside, the compiler kept nine times the block's input
            return checkpoint(run, self.block, False, *args, use_reentrant=False, **kwargs)
        return run(self.block, mode == "selective", *args, **kwargs)
