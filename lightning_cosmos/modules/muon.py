"""Muon: momentum whose singular values are all made about equal."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from lightning_cosmos.parallel import sharding

_QUINTIC, _ITERATIONS = (3.4445, -4.775, 2.0315), 5  # Keller Jordan's Newton-Schulz iteration
_TYPICAL_STEP = 0.2  # the RMS of AdamW's, so that one learning rate suits both


class Muon(AdamW):
    """Muon for matrices and AdamW for all other weights, with AdamW's arguments. torch's Muon takes matrices only.

    `betas[0]` is the momentum. It suits small models from scratch: under FSDP, every rank gathers each matrix's update.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            gradients = {}
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.ndim == 2 and weight.grad is not None:
                        self._move(weight, group)
                        gradients[weight], weight.grad = weight.grad, None
            inspect.unwrap(AdamW.step)(self)  # the wrapper would call the step hooks again
            for weight, gradient in gradients.items():
                weight.grad = gradient
        return loss

    def _move(self, weight: Any, group: dict[str, Any]) -> None:
        if getattr(self, "found_inf", None):  # a gradient scaler leaves the skipping to a fused optimizer
            return
        state, momentum, rate = self.state[weight], group["betas"][0], float(group["lr"])
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        state["step"] += 1
        ahead = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - momentum), momentum)
        whole = ahead.full_tensor() if sharding.is_dtensor(ahead) else ahead
        update = sharding.local_part(_orthogonalised(whole), weight)
        size = _TYPICAL_STEP * max(weight.shape) ** 0.5 * (1 if group["maximize"] else -1)
        sharding.local(weight).mul_(1 - rate * group["weight_decay"]).add_(update, alpha=rate * size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    (a, b, c), x = _QUINTIC, matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=b, alpha=c), x, beta=a)
    return x
