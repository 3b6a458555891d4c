from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_cosmos import internals
from lightning_cosmos.callbacks.every_n import EveryN


class Validation(EveryN):
    """Validate every so many optimizer steps, never inside an accumulation window.

    Lightning's own `val_check_interval` counts micro-batches; it and `limit_val_batches` keep their meaning.

    Args:
        every_n: Optimizer steps between validations; 0 for none.
        on_start: Also validate before the first step of a new run.
        on_end: Also validate at `max_steps`.
    """

    def __init__(self, every_n: int = 1000, *, on_start: bool = False, on_end: bool = True) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self.on_start = on_start
        self.on_end = on_end

    def is_due(self, trainer: Trainer, iteration: int) -> bool:
        at_end = self.on_end and bool(self.every_n) and iteration == trainer.max_steps
        return at_end or super().is_due(trainer, iteration)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self.on_start and trainer.global_step == 0:
            with isolate_rng():  # like Lightning's sanity check, it leaves the first shuffle as it would be
                self.every_n_impl(trainer, pl_module, None, None, 0)

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        if trainer.enable_validation:
            internals.run_validation(trainer)
