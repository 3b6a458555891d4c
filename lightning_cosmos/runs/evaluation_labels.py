from typing import Any

from lightning.pytorch import Callback, LightningModule

from lightning_cosmos import storage
from lightning_cosmos.callbacks import PowerEMA
from lightning_cosmos.callbacks.every_n import callbacks_of
from lightning_cosmos.data import FolderDataModule, StreamDataModule
from lightning_cosmos.loggers import JSONLLogger


class EvaluationLabels(Callback):
    """Says in the rows of `metrics.eval.jsonl` which weights were scored, and on what."""

    def on_validation_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            return
        data = trainer.datamodule
        loaded = getattr(trainer.strategy.checkpoint_io, "loaded", None) or trainer.ckpt_path
        start = getattr(pl_module, "init_from", None) or getattr(pl_module, "pretrained", None)
        source = loaded if trainer.ckpt_path else None if trainer.global_step else start
        labels: dict[str, Any] = {
            "checkpoint": source and str(source),
            "weights": "ema" if any(each.is_applied for each in callbacks_of(trainer, PowerEMA)) else "plain",
            "data": data and type(data).__name__,
        }
        if isinstance(data, FolderDataModule):
            labels["data"] = data.footage() or data.cache
        if isinstance(data, StreamDataModule):
            labels["samples"] = sum(map(len, data.val_entries.values()))
        for logger in trainer.loggers:
            if isinstance(logger, JSONLLogger):
                logger.labels |= storage.redact(labels)

    on_test_epoch_start = on_validation_epoch_start
