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
            gradients: dict[Tensor, Tensor | None] = {}
            for group in self.param_groups:
                matrices = [weight for weight in group["params"] if weight.ndim == 2 and weight.grad is not None]
                for shape in dict.fromkeys(weight.shape for weight in matrices):
                    self._move([weight for weight in matrices if weight.shape == shape], group)
                for weight in matrices:
                    gradients[weight], weight.grad = weight.grad, None
            inspect.unwrap(AdamW.step)(self)  # the wrapper would call the step hooks again
            for weight, gradient in gradients.items():
                weight.grad = gradient
        return loss

    def _move(self, weights: list[Any], group: dict[str, Any]) -> None:
        if getattr(self, "found_inf", None):  # a gradient scaler leaves the skipping to a fused optimizer
            return
        rate, size = float(group["lr"]), _TYPICAL_STEP * max(weights[0].shape) ** 0.5 * (1 if group["maximize"] else -1)
        updates = _orthogonalised(torch.stack([self._momentum(weight, group["betas"][0]) for weight in weights]))
        for weight, update in zip(weights, updates, strict=True):
            part = sharding.local(weight).mul_(1 - rate * group["weight_decay"])
            part.add_(sharding.local_part(update, weight), alpha=rate * size)

    def _momentum(self, weight: Any, decay: float) -> Tensor:
        """Nesterov's, of the whole matrix."""
        if not (state := self.state[weight]):
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        state["step"] += 1
        ahead = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - decay), decay)
        return ahead.full_tensor() if sharding.is_dtensor(ahead) else ahead


def _orthogonalised(matrices_NRC: Tensor) -> Tensor:
    if matrices_NRC.shape[1] > matrices_NRC.shape[2]:
        return _orthogonalised(matrices_NRC.mT).mT
    (a, b, c), x = _QUINTIC, matrices_NRC / matrices_NRC.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=b, alpha=c), x, beta=a)
    return x
