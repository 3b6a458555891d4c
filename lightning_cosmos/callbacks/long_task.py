from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, Timer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_cosmos.callbacks.every_n import EveryN, callbacks_of
from lightning_cosmos.callbacks.power_ema import trained_weights
from lightning_cosmos.checkpoints.position import rng_state
from lightning_cosmos.parallel import sharding

_OWED_KEY = "cosmos_owed_tasks"


class Outset(NamedTuple):
    """What a task began with."""

    generators: dict[str, Any]
    weight_sums: list[Tensor]
    others_wait: bool  # other people's callbacks have yet to hear of this step

    def has_same_weights(self, trainer: Trainer) -> bool:
        """Another library's EMA or optimizer may have put its own in for a validation. They must not be saved."""
        with trained_weights(trainer):
            return all(map(torch.equal, self.weight_sums, _weight_sums(trainer)))


class LongTask(EveryN):
    """Periodic work between two steps that `Checkpointer` may cut short. The run that resumes does it again."""

    def __init__(self, every_n: int) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self.outset: Outset | None = None  # while it runs, and after an exception in it
        self._done_at: int | None = None
        self._owed = False

    def run(self, trainer: Trainer, pl_module: LightningModule, batch: Any, iteration: int) -> None:
        """`batch` is the step's last, or None after a resume."""
        raise NotImplementedError

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        self.outset = Outset(rng_state(trainer.strategy.root_device), _weight_sums(trainer), self._others_wait(trainer))
        self.run(trainer, pl_module, batch, iteration)
        self.outset, self._done_at = None, iteration

    def _others_wait(self, trainer: Trainer) -> bool:
        callbacks = callbacks_of(trainer, Callback)
        return any(
            is_overridden("on_train_batch_end", callback)
            and not isinstance(callback, ProgressBar | Timer)
            and not type(callback).__module__.startswith("lightning_cosmos.")
            for callback in callbacks[callbacks.index(self) + 1 :]
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        step, self.outset = trainer.global_step, None
        self._done_at = step if step and not self._owed and self.is_due(trainer, step) else None

    def redo_if_owed(self, trainer: Trainer) -> None:
        owed, self._owed = self._owed, False
        if owed and self.is_due(trainer, trainer.global_step):
            self.every_n_impl(trainer, trainer.lightning_module, None, None, trainer.global_step)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        step = trainer.global_step
        if (self.outset or self._iteration < step) and self._done_at != step and self.is_due(trainer, step):
            checkpoint.setdefault(_OWED_KEY, []).append(self.state_key)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._owed = trainer.state.fn == "fit" and self.state_key in checkpoint.get(_OWED_KEY, ())


def _weight_sums(trainer: Trainer) -> list[Tensor]:
    sharding.reshard(trainer.lightning_module)
    return [sharding.local(parameter).sum() for parameter in trainer.lightning_module.parameters()]
