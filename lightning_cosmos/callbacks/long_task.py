from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos.callbacks.every_n import EveryN

_OWED_KEY = "cosmos_owed_tasks"


class LongTask(EveryN):
    """Periodic work between two steps that a stop may cut short. The run that resumes does it again."""

    def __init__(self, every_n: int) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self.is_running = False
        self._done_at: int | None = None
        self._owed = False

    def run(self, trainer: Trainer, pl_module: LightningModule, batch: Any, iteration: int) -> None:
        """`batch` is the step's last, or None after a resume."""
        raise NotImplementedError

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        self.is_running = True  # and so it stays after an exception, for `Checkpointer.on_exception` to see
        self.run(trainer, pl_module, batch, iteration)
        self.is_running, self._done_at = False, iteration

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        step = trainer.global_step
        owed, self._owed, self.is_running = self._owed, False, False
        self._done_at = step if step and not owed and self.is_due(trainer, step) else None
        if owed and self.is_due(trainer, step):
            self.every_n_impl(trainer, pl_module, None, None, step)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        step = trainer.global_step
        if (self.is_running or self._iteration < step) and self._done_at != step and self.is_due(trainer, step):
            checkpoint.setdefault(_OWED_KEY, []).append(self.state_key)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._owed = trainer.state.fn == "fit" and self.state_key in checkpoint.get(_OWED_KEY, ())
