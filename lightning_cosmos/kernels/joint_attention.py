"""One attention over a sample's own tokens and its text, whose padding is left out.

Queries are (B, S, H, E). The tokens' keys and values are (B, S, G, E) and the text's (B, L, G, E), where H / G heads
share each of the G. From `lengths` (B,) on, a sample's text is padding.

A mask would slow the whole attention, of which the text is a small part. So on an H100 cuDNN attends to the tokens with
no mask, and a kernel of ours carries its softmax on over the text. Given the result of both, each gives its own part of
the gradients.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_cosmos import internals
from lightning_cosmos.errors import brief, log
from lightning_cosmos.kernels.dispatch import fuses, is_hopper, operator

FEWEST_TOKENS = 128  # below, there is nothing to gain
_TOLERANCE = 0.03  # of a relative error; rounding to bfloat16 gives a fifth of it

_is_right: dict[tuple[torch.device, torch.dtype, int], bool] = {}


def attend_jointly_torch(q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, lengths: Tensor) -> Tensor:
    # With a mask, not all of torch's fused kernels share heads, and its plain one would keep every score.
    k, v = (torch.cat(pair, 1).repeat_interleave(q.shape[2] // k.shape[2], 2) for pair in ((k, text_k), (v, text_v)))
    is_real = torch.arange(k.shape[1], device=q.device) < k.shape[1] - text_k.shape[1] + lengths[:, None, None, None]
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_real).transpose(1, 2)


def attend_jointly(q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, lengths: Tensor) -> Tensor:
    is_fused = _has_passed(q.device, q.dtype, q.shape[3]) and q.shape[1] >= FEWEST_TOKENS and not text_v.requires_grad
    return (FusedJointAttention.apply if is_fused else attend_jointly_torch)(q, k, v, text_k, text_v, lengths)


def try_fused(x: Tensor, head_dim: int) -> None:
    """Allow the fused version for activations like `x`, if it agrees with the plain one. Call it outside any block.

    It rests on operators that torch may change, and on what the installed cuDNN can do.
    """
    if torch.compiler.is_compiling() or (key := (x.device, x.dtype, head_dim)) in _is_right:
        return
    _is_right[key] = False
    if fuses(x) and is_hopper(x.device) and head_dim in (64, 128):
        try:
            fault = None if (error := _largest_error(*key)) < _TOLERANCE else f"a relative error of {error:.2g}"
        except Exception as failure:
            fault = brief(failure)
        if fault:
            log.warning(f"Cosmos 3's fast attention fails its check here ({fault}), so the slower one is used.")
        _is_right[key] = fault is None


@torch.compiler.assume_constant_result
def _has_passed(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return _is_right.get((device, dtype, head_dim), False)


def _largest_error(device: torch.device, dtype: torch.dtype, head_dim: int) -> float:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        generator, sizes = torch.Generator().manual_seed(0), [(130, 2), (130, 1), (130, 1), (80, 1), (80, 1), (130, 2)]
        *inputs, text_v, d_out = (
            torch.randn(2, *size, head_dim, generator=generator).to(device, dtype) for size in sizes
        )
        lengths, results = torch.tensor([70, 9], device=device, dtype=torch.int32), []
        for attention, precision in ((FusedJointAttention.apply, dtype), (attend_jointly_torch, torch.float32)):
            q, k, v, text_k = leaves = [each.detach().to(precision).requires_grad_() for each in inputs]
            out = attention(q, k, v, text_k, text_v.to(precision), lengths)
            results.append([out, *torch.autograd.grad(out, leaves, d_out.to(precision))])
        return torch.stack([(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)]).max().item()


def _forward_outputs(q: Tensor, *_: Tensor) -> list[Tensor]:
    return [q.new_empty(q.shape), q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32)]


@operator("joint_attention", _forward_outputs)
def _forward(q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, lengths: Tensor) -> list[Tensor]:
    from lightning_cosmos.kernels import joint_attention_triton

    q = q.contiguous()
    out, log_sums = internals.attention_and_log_sums(q, k, v)
    joint_attention_triton.forward(q, text_k, text_v, lengths, out, log_sums)
    return [out, log_sums]


def _backward_outputs(d_out: Tensor, saved: list[Tensor], for_text: bool) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in saved[: 3 + for_text]]


@operator("joint_attention_backward", _backward_outputs)
def _backward(d_out: Tensor, saved: list[Tensor], for_text: bool) -> list[Tensor]:
    from lightning_cosmos.kernels import joint_attention_triton

    q, k, v, text_k, text_v, lengths, out, log_sums = saved
    q, d_out = q.contiguous(), d_out.contiguous()
    d_q, d_k, d_v = internals.attention_gradients(d_out, q, k, v, out, log_sums)
    d_text = joint_attention_triton.backward(d_out, q, text_k, text_v, lengths, out, log_sums, d_q, for_text)
    return [d_q, d_k, d_v, *d_text]


class FusedJointAttention(torch.autograd.Function):
    """The text's values get no gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, lengths: Tensor) -> Tensor:
        out, log_sums = _forward(q, k, v, text_k, text_v, lengths)
        ctx.save_for_backward(q, k, v, text_k, text_v, lengths, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _backward(d_out, list(ctx.saved_tensors), ctx.needs_input_grad[3])
        return *gradients, *[None] * (6 - len(gradients))
