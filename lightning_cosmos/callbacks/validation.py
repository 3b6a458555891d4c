from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_cosmos import internals
from lightning_cosmos.callbacks.long_task import LongTask


class Validation(LongTask):
    """Validate every so many optimizer steps, never inside an accumulation window.

    With `check_val_every_n_epoch=None` it replaces Lightning's validation at the end of each epoch. A
    `val_check_interval` that you set, in micro-batches, adds to it. No step is validated twice.

    Args:
        every_n: Optimizer steps between validations; 0 for none.
        on_start: Also validate before the first step of a new run.
        on_end: Also validate at `max_steps` or `max_epochs`.
    """

    def __init__(self, every_n: int = 1000, *, on_start: bool = False, on_end: bool = True) -> None:
        super().__init__(every_n)
        self.on_start = on_start
        self.on_end = on_end

    def is_due(self, trainer: Trainer, iteration: int) -> bool:
        at_end = self.on_end and bool(self.every_n) and iteration == trainer.max_steps
        return at_end or super().is_due(trainer, iteration)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.resources.enter_context(internals.validation_veto(trainer, lambda: self._is_surplus(trainer)))
        if self.on_start and trainer.global_step == 0:
            with isolate_rng():  # like Lightning's sanity check, it leaves the first shuffle as it would be
                self.every_n_impl(trainer, pl_module, None, None, 0)

    def _is_surplus(self, trainer: Trainer) -> bool:
        """Whether to leave out a validation that Lightning is about to run."""
        if self._done_at == trainer.global_step:
            return True
        interval = getattr(trainer, "val_check_interval", None)  # a time is kept elsewhere
        by_default = trainer.check_val_every_n_epoch is None and isinstance(interval, float) and interval == 1
        ends = trainer.should_stop or (self.on_end and trainer.current_epoch + 1 == trainer.max_epochs)
        awaited = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        return bool(self.every_n) and by_default and not ends and not awaited

    def run(self, trainer: Trainer, pl_module: LightningModule, batch: Any, iteration: int) -> None:
        if trainer.enable_validation:
            internals.run_validation(trainer)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.outset:  # checkpoints that are saved for this validation must not ask for it again
            self._done_at = trainer.global_step
