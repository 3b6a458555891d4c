from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_cosmos.callbacks.every_n import EveryN
from lightning_cosmos.callbacks.window import emit


class OptimizerMonitor(EveryN):
    """Log `optim/lr_i` and `optim/weight_decay_i` as the latest update used them, before the schedule moved on.

    Parameter groups are numbered through all optimizers, in order.

    Args:
        every_n: Optimizer steps between rows. None follows `trainer.log_every_n_steps`.
    """

    _logs_rows = True

    def __init__(self, every_n: int | None = None) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self._used: dict[str, Tensor | float] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._used = {}

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        groups = [(owner, group) for owner in trainer.optimizers for group in owner.param_groups]
        for index, (owner, group) in enumerate(groups):
            if owner.param_groups is optimizer.param_groups:  # also true through Lightning's wrapper
                for name in ("lr", "weight_decay"):
                    if (value := group.get(name)) is not None:
                        self._used[f"optim/{name}_{index}"] = value.clone() if isinstance(value, Tensor) else value

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        emit(trainer, {key: float(value) for key, value in self._used.items()}, iteration)
