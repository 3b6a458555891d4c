"""Loggers for any Lightning project, and reading back what they wrote."""

from typing import TYPE_CHECKING

from lightning_cosmos import _on_first_use
from lightning_cosmos.loggers.jsonl import JSONLLogger
from lightning_cosmos.loggers.rows import load_metrics
from lightning_cosmos.loggers.wandb_run import WandbRunLogger, upload_run

if TYPE_CHECKING:
    from lightning_cosmos.loggers.plot import plot_runs

__all__ = ["JSONLLogger", "WandbRunLogger", "load_metrics", "plot_runs", "upload_run"]
__getattr__ = _on_first_use(plot_runs="loggers.plot")
