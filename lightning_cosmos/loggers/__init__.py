"""Loggers for any Lightning project, and reading back what they wrote."""

from lightning_cosmos.loggers.jsonl import JSONLLogger
from lightning_cosmos.loggers.plot import plot_runs
from lightning_cosmos.loggers.rows import load_metrics
from lightning_cosmos.loggers.upload import upload_run
from lightning_cosmos.loggers.wandb_run import WandbRunLogger

__all__ = ["JSONLLogger", "WandbRunLogger", "load_metrics", "plot_runs", "upload_run"]
