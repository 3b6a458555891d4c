from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_cosmos.callbacks.every_n import EveryN
from lightning_cosmos.callbacks.timing import PauseAware, Timeline
from lightning_cosmos.callbacks.window import across_ranks, emit

PHASES = ("dataloader_train", "forward", "backward", "optimizer_step")
_MAX_MARKS = 1 << 14


class PhaseClock(PauseAware, EveryN):
    """Marks the end of each phase of a training step on a timeline."""

    _logs_rows = True

    def __init__(self, every_n: int | None) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self._timeline = Timeline()
        self._paused = False

    def end_phase(self, phase: str | None) -> None:
        """None ends a stretch of time that belongs to no phase."""
        self._timeline.mark(phase)

    def pause(self, trainer: Trainer, reason: str) -> None:
        self._paused = True

    def resume(self, trainer: Trainer) -> None:
        if self._paused:
            self._paused = False
            self.end_phase(None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._timeline = Timeline(trainer.strategy.root_device)
        self.end_phase(None)
        if not pl_module.automatic_optimization:  # another forward pass may follow a step, within the batch
            for optimizer in trainer.optimizers:
                handle = optimizer.register_step_post_hook(lambda *_: self.end_phase("optimizer_step"))
                self.resources.callback(handle.remove)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.resume(trainer)
        self.end_phase("dataloader_train")

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self.end_phase("forward")

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.end_phase("backward")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.end_phase("optimizer_step")
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)


class PhaseTimer(PhaseClock):
    """Log where a step's time goes: `timer/{dataloader_train,forward,backward,optimizer_step}`.

    Each is the mean seconds per optimizer step, over the window and the ranks. On a GPU the times are the device's,
    so `dataloader_train` is how long it stood idle between batches.

    Args:
        every_n: Optimizer steps between rows. None follows `trainer.log_every_n_steps`.
    """

    def __init__(self, every_n: int | None = None) -> None:
        super().__init__(every_n)
        self._restart(0)

    def _restart(self, iteration: int) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._since = iteration

    def _read(self) -> None:
        for phase, seconds in self._timeline.read():
            if phase:
                self._seconds[phase] += seconds

    def end_phase(self, phase: str | None) -> None:
        super().end_phase(phase)
        if len(self._timeline) > _MAX_MARKS:
            self._read()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._restart(trainer.global_step)

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        self._read()
        steps = (iteration - self._since) * trainer.world_size
        totals = across_ranks(trainer, list(self._seconds.values()))
        self._restart(iteration)
        emit(trainer, {f"timer/{phase}": total / steps for phase, total in zip(PHASES, totals, strict=True)}, iteration)
