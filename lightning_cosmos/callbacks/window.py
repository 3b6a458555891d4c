"""Sums over a logging window, and the one way out for metrics."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_cosmos.callbacks.every_n import EveryN, callbacks_of
from lightning_cosmos.checkpoints.ranks import Ranks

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


class Term(NamedTuple):
    series: str
    value: Tensor | float
    weight: Tensor | float = 1
    scale: float = 1
    iteration: int = 0


class Window(Metric):
    """Weighted sums and counts of named series, as one tensor whose shape the ranks agree on whatever each has seen.

    `update` only keeps references: it launches no kernel and never waits for the device.
    """

    full_state_update = False
    sums: Tensor  # a `Total` for each series

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)  # only a trainer knows who takes part
        self.add_state("sums", torch.zeros(0, 3, dtype=torch.float64, device="cpu"), dist_reduce_fx="sum")
        self.nonfinite: list[Term] = []  # this rank's
        self._series: list[str] = []
        self._agreed = 0  # how many of them all ranks know
        self._unread: list[Term] = []

    def update(self, *terms: Term) -> None:
        self._unread.extend(terms)
        if len(self._unread) >= _MAX_UNREAD:
            self.read()

    def read(self) -> None:
        """Fetch this rank's values from the device."""
        terms, self._unread, totals = self._unread, [], self._rows()
        values, weights = to_floats([term.value for term in terms]), to_floats([term.weight for term in terms])
        for term, value, weight in zip(terms, values, weights, strict=True):
            total = totals.setdefault(term.series, [0.0, 0.0, 0.0])
            if math.isfinite(value):
                total[0] += value * term.scale * weight
                total[1] += weight
            elif weight:
                total[2] += 1
                if len(self.nonfinite) < _MAX_UNREAD:
                    self.nonfinite.append(term._replace(value=value))
        self.restore(totals)

    def _rows(self) -> dict[str, list[float]]:
        return dict(zip(self._series, self.sums.tolist(), strict=True))

    def restore(self, rows: Mapping[str, Sequence[float]], order: Iterable[str] = ()) -> None:
        rows = {**dict.fromkeys(order, Total()), **self._rows(), **rows}
        self._series, self.sums = list(rows), self.sums.new_tensor(list(rows.values())).view(-1, 3)

    def compute(self) -> dict[str, Total]:
        self.read()
        return {name: Total(*row) for name, row in self._rows().items()}

    def reset(self) -> None:
        super().reset()
        self.sums, self._unread, self.nonfinite = self.sums.new_zeros(len(self._series), 3), [], []

    def totals(self, trainer: Trainer) -> defaultdict[str, Total]:
        """The sums over all ranks so far. Every rank must call it."""
        self.update()  # or an empty window would be warned about
        self.read()
        if across_ranks(trainer, [len(self._series) - self._agreed])[0]:
            names = sorted(set().union(*Ranks.of(trainer).each(lambda: self._series)))
            self.restore({}, names)
            self._agreed = len(names)

        def summed(sums: Tensor, group: Any) -> list[Tensor]:
            return [sums.new_tensor(across_ranks(trainer, sums.flatten().tolist())).view(-1, 3)]

        with self.sync_context(summed, should_sync=trainer.world_size > 1 and bool(self._series)):
            return defaultdict(Total, self.compute())

    def close(self, trainer: Trainer) -> defaultdict[str, Total]:
        totals = self.totals(trainer)
        self.reset()
        return totals


class WindowedCallback(EveryN):
    """A periodic callback whose open window survives a checkpoint, on any number of ranks."""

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
