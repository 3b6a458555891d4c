"""Sums over a logging window, and the one way out for metrics."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_cosmos.callbacks.every_n import EveryN
from lightning_cosmos.callbacks.lookup import callbacks_of

_STATE_KEY = "cosmos_windows"
_MAX_UNREAD = 1 << 14  # bounds memory when windows are very long or never close


def emit(trainer: Trainer, metrics: Mapping[str, float], iteration: int) -> None:
    """Hand one row to every logger, and to the callbacks that monitor metrics."""
    values = torch.tensor(list(metrics.values()), dtype=torch.float64)
    trainer.callback_metrics.update(zip(metrics, values.unbind(), strict=True))
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step=iteration)
        logger.save()


def across_ranks(trainer: Trainer, values: Sequence[float], op: str = "SUM") -> list[float]:
    """Reduce a list that has the same length on every rank."""
    if trainer.world_size == 1 or not dist.is_initialized():
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64, device=trainer.strategy.root_device)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
    return tensor.tolist()


def to_floats(values: Sequence[Tensor | float]) -> list[float]:
    """Read many scalars with one wait for each device."""
    floats = [0.0 if isinstance(value, Tensor) else float(value) for value in values]
    kinds: dict[tuple[int, torch.dtype], dict[int, Tensor]] = {}
    for index, value in enumerate(values):
        if isinstance(value, Tensor):
            kinds.setdefault((value.get_device(), value.dtype), {})[index] = value
    for scalars in kinds.values():
        for index, number in zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True):
            floats[index] = number
    return floats


def as_scalar(value: Tensor | float) -> Tensor | float:
    """Cut a value loose from its graph; a per-sample one becomes its mean."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach() if value.requires_grad else value
    return value.double().mean() if value.ndim else value


class Total(NamedTuple):
    sum: float = 0.0  # of weight * value, over finite values
    weight: float = 0.0
    nonfinite: float = 0.0

    @property
    def mean(self) -> float:
        return self.sum / self.weight


def combine(totals: Iterable[Total]) -> Total:
    return Total(*map(sum, zip(*totals, strict=True)))


class Window:
    """Weighted sums of a fixed set of series, so that every rank reduces the same shape whatever it has seen.

    `add` only keeps a reference to the value: it launches no kernel and never waits for the device.
    """

    def __init__(self, *series: str) -> None:
        self._series = series
        self.clear()

    def clear(self) -> None:
        self._totals = {name: [0.0, 0.0, 0.0] for name in self._series}
        self._unread: list[tuple[str, Tensor | float, float, float, int]] = []
        self.nonfinite_events: list[tuple[str, float, int]] = []  # this rank's: series, value, iteration

    def add(self, series: str, value: Tensor | float, weight: float = 1, scale: float = 1, iteration: int = 0) -> None:
        self._unread.append((series, value, weight, scale, iteration))
        if len(self._unread) >= _MAX_UNREAD:
            self.read()

    def count(self, series: str, amount: float) -> None:
        self._totals[series][0] += amount

    def read(self) -> None:
        """Fetch this rank's values from the device."""
        unread, self._unread = self._unread, []
        values = to_floats([entry[1] for entry in unread])
        for value, (series, _, weight, scale, iteration) in zip(values, unread, strict=True):
            total = self._totals[series]
            if math.isfinite(value):
                total[0] += value * scale * weight
                total[1] += weight
            else:
                total[2] += 1
                if len(self.nonfinite_events) < _MAX_UNREAD:
                    self.nonfinite_events.append((series, value, iteration))

    def totals(self, trainer: Trainer) -> dict[str, Total]:
        """The sums over all ranks so far. Every rank must call it."""
        self.read()
        flat = across_ranks(trainer, [number for total in self._totals.values() for number in total])
        return {name: Total(*flat[3 * index : 3 * index + 3]) for index, name in enumerate(self._series)}

    def close(self, trainer: Trainer) -> dict[str, Total]:
        totals = self.totals(trainer)
        self.clear()
        return totals

    def restore(self, totals: Mapping[str, Sequence[float]]) -> None:
        self._totals.update({name: list(total) for name, total in totals.items() if name in self._totals})


class WindowedCallback(EveryN):
    """A periodic callback whose open window survives a checkpoint, on any number of ranks."""

    def __init__(self, every_n: int | None, *series: str) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self._window = Window(*series)
        self._samples_before = 0  # on all ranks, before the open window

    def _forget(self) -> None:
        self._window.clear()
        self._samples_before = 0

    def _slot(self, trainer: Trainer) -> str:
        # Lightning's own callback state allows neither a collective nor two equal instances.
        twins = [other for other in callbacks_of(trainer, WindowedCallback) if other.state_key == self.state_key]
        return f"{self.state_key}#{twins.index(self)}"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 or trainer.global_step != self._iteration:  # left over from another run
            self._forget()
        super().on_train_start(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        totals = {name: list(total) for name, total in self._window.totals(trainer).items()}
        state = {"totals": totals, "samples_before": self._samples_before}
        checkpoint.setdefault(_STATE_KEY, {})[self._slot(trainer)] = state

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._forget()
        self._iteration = checkpoint["global_step"]
        if state := checkpoint.get(_STATE_KEY, {}).get(self._slot(trainer)):
            self._samples_before = state["samples_before"]
            if trainer.is_global_zero:  # the sums are already those of all ranks
                self._window.restore(state["totals"])
