import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_cosmos.callbacks.every_n import EveryN, callbacks_of
from lightning_cosmos.callbacks.grad_clip import GradClip
from lightning_cosmos.callbacks.window import across_ranks, as_scalar, to_floats
from lightning_cosmos.contracts import step_loss
from lightning_cosmos.errors import RunError, require
from lightning_cosmos.parallel import sharding

_STATE_KEY = "cosmos_unstable_streak"


class DivergenceGuard(EveryN):
    """Stop a run after too many unstable steps in a row, and hold `Checkpointer` back during such a streak.

    A step is unstable if a loss on any rank, or a gradient that `GradClip` saw, was not finite. The check is made at
    logging steps and before checkpoints, so that it adds no wait for the GPU.

    Args:
        max_unstable_steps: The length of streak that ends the run.
    """

    def __init__(self, max_unstable_steps: int = 50) -> None:
        super().__init__(barrier_after_run=False)
        require(max_unstable_steps >= 1, f"max_unstable_steps is {max_unstable_steps}; use 1 or more.")
        self.max_unstable_steps = max_unstable_steps
        self._streak = 0
        self._checked = 0  # the iteration up to which `_streak` is known
        self._losses: list[tuple[int, Tensor | float]] = []
        self._gradient_flags: list[tuple[int, Tensor | float]] = []
        self._clips: list[GradClip] = []

    def interval(self, trainer: Trainer) -> int:
        return super().interval(trainer) or self.max_unstable_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._checked:
            self._streak = 0
        super().on_train_start(trainer, pl_module)
        self._checked, self._losses, self._gradient_flags = trainer.global_step, [], []
        self._clips = callbacks_of(trainer, GradClip)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = step_loss(outputs)
        for step in range(self._iteration, max(trainer.global_step, self._iteration + 1)):
            if loss is not None:
                self._losses.append((step, as_scalar(loss)))
            if step < trainer.global_step:
                self._gradient_flags += [(step, clip.last_nonfinite) for clip in self._clips]
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def streak(self, trainer: Trainer) -> int:
        """Unstable steps in a row up to now. Raises at the limit. Every rank must call it."""
        unstable = [0.0] * (self._iteration - self._checked)
        for records, is_bad in (
            (self._losses, lambda x: not math.isfinite(x)),
            (self._gradient_flags, lambda x: x > 0),
        ):
            for (step, _), value in zip(records, to_floats([value for _, value in records]), strict=True):
                if is_bad(value) and step < self._iteration:
                    unstable[step - self._checked] = 1.0
            records.clear()
        for flag in across_ranks(trainer, unstable) if unstable else ():
            self._checked += 1
            self._streak = self._streak + 1 if flag else 0
            if self._streak >= self.max_unstable_steps:
                first = self._checked - self._streak + 1
                raise RunError(
                    f"{self._streak} unstable steps in a row (non-finite loss or gradients) from iteration {first}; "
                    "stopping. The last good checkpoint is kept. Lower the learning rate or check the data."
                )
        return self._streak

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        self.streak(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.streak(trainer):
            broken = any(not sharding.local(parameter).isfinite().all() for parameter in pl_module.parameters())
            if across_ranks(trainer, [broken])[0]:
                raise RunError(
                    f"The weights are no longer finite after {self._streak} unstable steps, so they are not saved. "
                    "Lower the learning rate, and keep GradClip's force_finite on."
                )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_STATE_KEY] = self._streak

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._streak, self._checked = checkpoint.get(_STATE_KEY, 0), checkpoint["global_step"]
