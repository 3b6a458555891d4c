"""Sums over a logging window, and the one way out for metrics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_cosmos.callbacks.every_n import EveryN, callbacks_of
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.contracts import counts_samples

_STATE_KEY = "cosmos_windows"
_MAX_UNREAD = 1 << 14  # bounds memory when windows are very long or never close
Term = tuple[str, Tensor | float, Tensor | float, float, int]  # the arguments of `Window.add`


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
    floats: list[Any] = list(values)
    kinds: dict[tuple[int, torch.dtype], dict[int, Tensor]] = {}
    for index, value in enumerate(values):
        if type(value) not in (int, float) and isinstance(value, Tensor):  # the first test is much the faster
            kinds.setdefault((value.get_device(), value.dtype), {})[index] = value
    for scalars in kinds.values():
        for index, number in zip(scalars, torch.stack(list(scalars.values())).tolist(), strict=True):
            floats[index] = number
    return list(map(float, floats))


def as_scalar(value: Any) -> Tensor | float:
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


class Window(Metric):
    """Weighted sums and counts of named series, as one tensor whose shape the ranks agree on whatever each has seen.

    `add` and `count` run in every step, so they only take notes: no kernel, no wait for the device, no `update`.
    """

    full_state_update = False
    sums: Tensor  # a `Total` for each series

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)  # only a trainer knows who takes part
        self.add_state("sums", torch.zeros(0, 3, dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")
        self.nonfinite: list[tuple[str, float, int]] = []  # this rank's: series, value, iteration
        self._series: list[str] = []
        self._agreed = 0  # how many of them all ranks know
        self._unread: list[Term] = []
        self._counts: dict[str, int] = {}

    def add(self, series: str, value: Any, weight: Any = 1, scale: float = 1, iteration: int = 0) -> None:
        self._unread.append((series, value, weight, scale, iteration))
        if len(self._unread) >= _MAX_UNREAD:
            self.update()

    def count(self, series: str, amount: int) -> None:
        self._counts[series] = self._counts.get(series, 0) + amount

    def update(self) -> None:
        """Fetch this rank's values from the device."""
        terms = self._unread + [(series, amount, 1, 1, 0) for series, amount in self._counts.items()]
        vars(self).update(_unread=[], _counts={})
        totals, numbers = self._rows(), to_floats([number for term in terms for number in term[1:3]])
        for (series, _, _, scale, iteration), value, weight in zip(terms, numbers[::2], numbers[1::2], strict=True):
            total = totals.setdefault(series, [0.0, 0.0, 0.0])
            if math.isfinite(value):
                total[0] += value * scale * weight
                total[1] += weight
            elif weight:
                total[2] += 1
                if len(self.nonfinite) < _MAX_UNREAD:
                    self.nonfinite.append((series, value, iteration))
        vars(self).update(_series=list(totals), sums=self.sums.new_tensor(list(totals.values())).view(-1, 3))

    def _rows(self) -> dict[str, list[float]]:
        return dict(zip(self._series, self.sums.tolist(), strict=True))

    def restore(self, rows: Mapping[str, Sequence[float]], order: Iterable[str] = ()) -> None:
        rows = {**dict.fromkeys(order, Total()), **self._rows(), **rows}
        self._series, self.sums = list(rows), self.sums.new_tensor(list(rows.values())).view(-1, 3)

    def compute(self) -> Tensor:
        return self.sums

    def reset(self) -> None:
        super().reset()
        # A module's own `setattr` is slow enough to show beside a small model.
        vars(self).update(sums=self.sums.new_zeros(len(self._series), 3), nonfinite=[], _unread=[], _counts={})

    def totals(self, trainer: Trainer) -> defaultdict[str, Total]:
        """The sums over all ranks so far. Every rank must call it."""
        self.update()
        if across_ranks(trainer, [len(self._series) - self._agreed])[0]:
            names = sorted(set().union(*Ranks.of(trainer).each(lambda: self._series)))
            self.restore({}, names)
            self._agreed = len(names)

        def summed(sums: Tensor, group: Any) -> list[Tensor]:
            return [sums.new_tensor(across_ranks(trainer, sums.flatten().tolist())).view(-1, 3)]

        with self.sync_context(summed) if trainer.world_size > 1 and self._series else nullcontext():
            return defaultdict(Total, {name: Total(*row) for name, row in self._rows().items()})

    def close(self, trainer: Trainer) -> defaultdict[str, Total]:
        totals = self.totals(trainer)
        self.reset()
        return totals


class WindowedCallback(EveryN):
    """A periodic callback whose open window survives a checkpoint, on any number of ranks."""

    _logs_rows = True
    _counts_samples = True

    def __init__(self, every_n: int | None) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self._window = Window()
        self._samples_before = 0  # on all ranks, before the open window

    def _forget(self) -> None:
        self._window.reset()
        self._samples_before = 0

    def _slot(self, trainer: Trainer) -> str:
        # Lightning's own callback state allows neither a collective nor two equal instances.
        alike = [other for other in callbacks_of(trainer, WindowedCallback) if other.state_key == self.state_key]
        return f"{self.state_key}#{alike.index(self)}"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 or trainer.global_step != self._iteration:  # left over from another run
            self._forget()
        self._counts_samples = counts_samples(trainer)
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
