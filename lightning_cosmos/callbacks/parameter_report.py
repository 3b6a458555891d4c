import logging
from typing import NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lightning_cosmos.callbacks.window import across_ranks
from lightning_cosmos.errors import log
from lightning_cosmos.parallel import sharding


class ParameterCounts(NamedTuple):
    total: int
    trainable: int
    frozen: int

    def __str__(self) -> str:
        return f"Parameters: {self.total:,} in all, {self.trainable:,} trainable, {self.frozen:,} frozen"


class ParameterReport(Callback):
    """Print the total, trainable and frozen parameter counts, and at debug level every name.

    The counts go to the loggers as the hyperparameters `params/{total,trainable,frozen}`.

    Example::

        ParameterReport.count(model).trainable
    """

    @staticmethod
    def count(model: nn.Module) -> ParameterCounts:
        """Shared parameters count once."""
        parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
        total = sum(p.numel() for p in parameters)
        trainable = sum(p.numel() for p in parameters if p.requires_grad)
        return ParameterCounts(total, trainable, total - trainable)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        counts = self.count(pl_module)
        if (group := sharding.flat_shard_group(trainer.model)) is not None:
            copies = trainer.world_size // group.size()
            counts = ParameterCounts(*(round(number / copies) for number in across_ranks(trainer, counts)))
        if not trainer.is_global_zero:
            return
        log.info(str(counts))
        if log.isEnabledFor(logging.DEBUG):
            for name, parameter in pl_module.named_parameters():
                log.debug(f"{'trainable' if parameter.requires_grad else 'frozen':9} {name}")
        for logger in trainer.loggers:
            logger.log_hyperparams({f"params/{name}": number for name, number in counts._asdict().items()})
