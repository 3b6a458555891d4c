import re
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_cosmos.errors import log

_SECONDS_BETWEEN_LINES = 30.0


class StepProgressBar(ProgressBar):
    """Progress in optimizer steps, with the time left. Piped, it prints plain lines.

    It shows the losses of `LossRecord`, and what the module logs with `prog_bar=True`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {"_enabled": self._enabled}  # all else belongs to the run in progress

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        steps = trainer.estimated_stepping_batches
        self._total = int(steps) if 0 < steps < float("inf") else None
        self._step = self._first_step = trainer.global_step
        self._began = self._shown_at = time.monotonic()
        console = Console()
        if self._enabled and (console.is_terminal and not console.is_jupyter):
            columns = (BarColumn(bar_width=20), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=console, auto_refresh=False)  # rich never joins that thread
            self._task = self._bar.add_task("Starting", total=self._total, completed=self._step)
            self._bar.start()

    def _status(self, trainer: Trainer) -> str:
        parts = [f"Step {self._step}" + (f"/{self._total}" if self._total else "")]
        metrics = trainer.callback_metrics
        named = [key for key in metrics if "train/loss" not in metrics and re.fullmatch(r"train/\w*loss", key)]
        shown = {key: metrics[key] for key in ("train/loss", *named, "val/loss") if key in metrics}
        parts += [f"{key} {float(value):.4g}" for key, value in (shown | trainer.progress_bar_metrics).items()]
        if self._total and self._step > self._first_step + 1:
            pace = (time.monotonic() - self._began) / (self._step - self._first_step - 1)
            parts.append(f"{timedelta(seconds=round(pace * max(0, self._total - self._step)))} left")
        return ", ".join(parts)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._enabled or trainer.global_step == self._step:
            return
        now = time.monotonic()
        if self._step == self._first_step:
            self._began = now  # the first step may have compiled the model
        self._step = trainer.global_step
        if now - self._shown_at >= (0.25 if self._bar else _SECONDS_BETWEEN_LINES):
            self._show(trainer)

    def _show(self, trainer: Trainer) -> None:
        self._shown_at = time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=self._step, description=self._status(trainer), refresh=True)
        else:
            log.info(self._status(trainer))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            self._show(trainer)
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
