"""Clocks shared by the timing callbacks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos.callbacks.every_n import callbacks_of


def synchronize(trainer: Trainer) -> None:
    if (device := trainer.strategy.root_device).type == "cuda":
        torch.cuda.synchronize(device)


class PauseAware:
    """For callbacks that keep validation, checkpoints and previews out of the time of a step."""

    def pause(self, trainer: Trainer, reason: str) -> None:
        raise NotImplementedError

    def resume(self, trainer: Trainer) -> None:
        raise NotImplementedError

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.pause(trainer, "validation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.resume(trainer)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.pause(trainer, "checkpoint")  # no hook follows a save, so the next batch ends this pause
        super().on_save_checkpoint(trainer, pl_module, checkpoint)  # type: ignore[misc]


@contextmanager
def paused(trainer: Trainer, reason: str) -> Iterator[None]:
    timers = callbacks_of(trainer, PauseAware)
    for timer in timers:
        timer.pause(trainer, reason)
    yield
    for timer in timers:
        timer.resume(trainer)


class Timeline:
    """Labelled moments. On a GPU they are CUDA events, so marking one never waits for the device."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._on_gpu = device is not None and device.type == "cuda"
        self._marks: list[tuple[Any, Any]] = []

    def __len__(self) -> int:
        return len(self._marks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Timeline, ()  # events cannot be pickled

    def mark(self, label: Any, replace_repeat: bool = False) -> None:
        if replace_repeat and self._marks and self._marks[-1][0] == label:
            self._marks.pop()
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((label, event))
        else:
            self._marks.append((label, time.perf_counter()))

    def read(self) -> list[tuple[Any, float]]:
        """Each label with the seconds since the mark before it. The last mark stays, as the next origin."""
        marks, self._marks = self._marks, self._marks[-1:]
        if self._on_gpu and marks:
            marks[-1][1].synchronize()
        return [
            (label, start.elapsed_time(end) / 1000 if self._on_gpu else end - start)
            for (_, start), (label, end) in zip(marks, marks[1:], strict=False)
        ]
