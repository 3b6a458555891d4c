import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_cosmos import internals
from lightning_cosmos.callbacks.window import WindowedCallback, combine, emit
from lightning_cosmos.contracts import ModalityFn, batch_modality
from lightning_cosmos.errors import require
from lightning_cosmos.kernels.gradients import TorchGradients, group_gradients, measure_on_host, rescale_on_host
from lightning_cosmos.parallel import sharding

_NORMS = ("image", "video", "other")
_EPS = 1e-6  # as in clip_grad_norm_
_LOT = 192  # tensors; the GPU reads one lot while the host collects the next
_Lot = tuple[int, list[Tensor]]  # the number of ranks that these gradients are split over, and this rank's parts


class GradClip(WindowedCallback):
    """Zero non-finite gradient entries, clip the global L2 norm, and record the norm before clipping.

    Each optimizer's gradients are clipped together, at its step. Logs `clip_grad_norm/{image,video,global}` and
    `clip_grad_norm/nonfinite_steps`, and with several optimizers each one's as `clip_grad_norm/optimizer_i`.

    Args:
        clip_norm: The largest norm allowed; `.inf` only records.
        force_finite: Set NaN and infinite entries to 0. If off they are left alone, outside the norm.
        modality_fn: Gives a batch's modality: "image", "video" or None.

    Example::

        Trainer(callbacks=[GradClip(clip_norm=1.0)])
    """

    def __init__(
        self, clip_norm: float = 1.0, force_finite: bool = True, *, modality_fn: ModalityFn | None = None
    ) -> None:
        super().__init__(None)
        require(clip_norm > 0, f"GradClip: clip_norm is {clip_norm}; use a positive number, or inf to only record.")
        self.clip_norm = clip_norm
        self.force_finite = force_finite
        self.modality_fn = modality_fn
        self.last_nonfinite: Tensor | float = 0.0  # above 0 if the latest step had such entries on any rank
        self._modalities: set[str | None] = set()
        self._stepped = False
        self._flat_shards = 1
        self._world_size = 1

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(
            not trainer.gradient_clip_val,
            f"GradClip and gradient_clip_val={trainer.gradient_clip_val} would both clip. Remove gradient_clip_val "
            "and set GradClip's clip_norm (--grad_clip.clip_norm).",
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        group = sharding.flat_shard_group(trainer.model)
        self._flat_shards = 1 if group is None else group.size()
        sharded = self._flat_shards > 1 or any(sharding.holders(p) > 1 for p in pl_module.parameters())
        self._world_size = trainer.world_size if sharded else 1  # replicas agree without being asked
        self._stepped = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._stepped:
            self._modalities.clear()
            self._stepped = False
        self._modalities.add(batch_modality(batch, pl_module, self.modality_fn))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler and any(p.grad is not None for group in optimizer.param_groups for p in group["params"]):
            internals.unscale_once(scaler, optimizer)  # also lets the scaler see an overflow before we hide it
        self._stepped = True
        if (result := self.clip(optimizer, trainer.strategy.root_device)) is None:
            return
        norm, self.last_nonfinite = result
        modality = next(iter(self._modalities)) if len(self._modalities) == 1 else None
        if trainer.is_global_zero:  # every rank has the same figures
            self._window.add(modality or "other", norm)
            self._window.add("nonfinite", self.last_nonfinite)
            if len(optimizers := trainer.optimizers) > 1 and optimizer in optimizers:
                self._window.add(f"optimizer_{optimizers.index(optimizer)}", norm)

    def clip(self, optimizer: Optimizer, device: torch.device) -> tuple[Tensor | float, Tensor | float] | None:
        """Returns the norm before clipping, and 1 or 0 for whether any entry was not finite."""
        lots = _local_gradients(optimizer, self._flat_shards)
        if device.type == "cpu" and self._world_size == 1:
            return self._clip_on_host([tensor for _, tensors in lots for tensor in tensors])
        return self._clip_on_device(lots, device)

    def _clip_on_host(self, tensors: list[Tensor]) -> tuple[float, float] | None:
        """In plain numbers: beside a small model, each operation on a scalar tensor shows."""
        if not tensors:
            return None
        squares, nonfinite = measure_on_host(tensors)
        norm = math.sqrt(squares)
        rescale_on_host(tensors, min(1.0, self.clip_norm / (norm + _EPS)), self.force_finite and nonfinite > 0)
        return norm, nonfinite

    def _clip_on_device(self, lots: Iterator[_Lot], device: torch.device) -> tuple[Tensor, Tensor] | None:
        groups: list[TorchGradients] = []
        total = None
        for holders, tensors in lots:
            for group in group_gradients(tensors):
                groups.append(group)
                part = group.measure()
                if self._world_size > 1:  # every part is counted once, however many ranks hold a copy
                    part = part * (holders / self._world_size)
                total = part if total is None else total + part.to(total.device)
        if self._world_size > 1:
            total = torch.zeros(2, dtype=torch.float64, device=device) if total is None else total.to(device)
            dist.all_reduce(total)
        if total is None:
            return None
        squares, nonfinite = total.unbind()
        norm, nonfinite = squares.sqrt(), nonfinite.sign()
        scale = (self.clip_norm / (norm + _EPS)).clamp_(max=1.0)
        for group in groups:
            group.rescale(scale, nonfinite if self.force_finite else torch.zeros_like(nonfinite))
        return norm, nonfinite

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        totals = self._window.close(trainer)
        norms = {"image": totals["image"], "video": totals["video"], "global": combine(totals[n] for n in _NORMS)}
        norms |= {name: total for name, total in totals.items() if name.startswith("optimizer_")}
        row = {f"clip_grad_norm/{name}": total.mean for name, total in norms.items() if total.weight}
        row["clip_grad_norm/nonfinite_steps"] = round(totals["nonfinite"].sum)
        emit(trainer, {**row, "iteration": iteration}, iteration)


def _local_gradients(optimizer: Optimizer, flat_shards: int) -> Iterator[_Lot]:
    """This rank's gradients as real, dense tensors."""
    tensors: dict[int, list[Tensor]] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient, holders = parameter.grad, flat_shards
            if gradient is None:
                continue
            if type(gradient) is not Tensor or gradient.requires_grad:
                gradient, holders = sharding.local(gradient), holders * sharding.holders(gradient)
            if gradient.is_sparse:  # repeated indices must be summed before they are squared
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad.values()
            if gradient.is_complex():
                gradient = torch.view_as_real(gradient)
            if gradient.numel():
                tensors.setdefault(holders, []).append(gradient)
                if len(tensors[holders]) == _LOT:
                    yield holders, tensors.pop(holders)
    yield from tensors.items()
