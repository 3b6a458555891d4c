from collections import Counter, defaultdict
from statistics import median_low
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_cosmos.callbacks.phase_timer import PhaseClock
from lightning_cosmos.callbacks.timing import synchronize
from lightning_cosmos.callbacks.window import emit
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.errors import RunError, log, require
from lightning_cosmos.parallel import sharding

_WATCHED_STEPS = 10  # the last of each window; bounds what the ranks exchange
_GRADIENT = "backward: a gradient is ready"


class StragglerDetector(PhaseClock):
    """Name a rank that is much slower than the others in data loading, forward, backward or the optimizer.

    Comparing durations would also blame the ranks that wait for it in a collective. So ranks note when they pass the
    same points, some just before collectives, and a rank is charged only with the time by which it falls behind.

    Args:
        report_freq: Optimizer steps between comparisons.
        max_diff: How many times slower a phase must be.
        raise_error: End the job when a rank is named.
        min_seconds: Delays per step below this are noise.
    """

    def __init__(
        self, report_freq: int = 100, max_diff: float = 2.0, raise_error: bool = False, *, min_seconds: float = 0.05
    ) -> None:
        super().__init__(report_freq)
        require(max_diff > 1, f"StragglerDetector: max_diff is {max_diff}; it is a ratio, so use more than 1.")
        self.max_diff = max_diff
        self.raise_error = raise_error
        self.min_seconds = min_seconds
        self._watching_since: int | None = None

    def end_phase(self, phase: str | None) -> None:
        if self._watching_since is not None:
            self._timeline.mark(phase, replace_repeat=phase == _GRADIENT)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watching_since = None
        super().on_train_start(trainer, pl_module)
        units = sharding.fsdp_units(pl_module)
        handles = [unit.register_forward_pre_hook(self._before_gather, prepend=True) for unit in units]
        handles += [getattr(unit, "module", unit).register_forward_pre_hook(self._after_gather) for unit in units]
        if not units:
            trainable = [parameter for parameter in pl_module.parameters() if parameter.requires_grad]
            handles = [parameter.register_hook(lambda _: self.end_phase(_GRADIENT)) for parameter in trainable]
        for handle in handles:
            self.resources.callback(handle.remove)

    def _before_gather(self, unit: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not self._paused:
            self.end_phase("forward")

    def _after_gather(self, unit: nn.Module, inputs: tuple[Any, ...]) -> None:
        # This input's gradient is ready just before the unit's gradients are reduced.
        tensor = next((value for value in inputs if isinstance(value, Tensor) and value.requires_grad), None)
        if tensor is not None and self._watching_since is not None:
            tensor.register_hook(lambda _: self.end_phase("backward"))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stepped = trainer.global_step > self._iteration
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if not stepped or self._watching_since is not None or trainer.world_size == 1 or not self.every_n:
            return
        if self.every_n - self._iteration % self.every_n <= _WATCHED_STEPS:
            synchronize(trainer)
            trainer.strategy.barrier()  # a common origin for the ranks' clocks
            self._watching_since = self._iteration
            self.end_phase(None)
            self._timeline.read()

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        if self._watching_since is None:
            return
        steps, self._watching_since = iteration - self._watching_since, None
        timelines = Ranks.of(trainer).each(self._timeline.read)
        findings = []
        for (rank, phase), (spent, behind) in _delays(timelines).items():
            usual = max(spent - behind, 1e-9)
            if behind / steps >= self.min_seconds and spent / usual > self.max_diff:
                text = f"rank {rank} takes {spent / steps:.3g} s a step in {phase}, the others {usual / steps:.3g} s"
                findings.append((behind, rank, text))
        row = {"straggler/count": len({rank for _, rank, _ in findings})}
        emit(trainer, {**row, "straggler/rank": max(findings)[1]} if findings else row, iteration)
        message = f"straggler at iteration {iteration}: {'; '.join(text for _, _, text in findings)}."
        if findings and self.raise_error:
            raise RunError(f"{message} Check that machine and its data, or turn raise_error off.")
        if findings and trainer.is_global_zero:
            log.warning(message)


def _delays(timelines: list[list[tuple[str | None, float]]]) -> dict[tuple[int, str], list[float]]:
    """For each rank and phase: the seconds spent, and the seconds by which it fell behind the median rank."""
    arrivals: list[dict[tuple[str | None, int], float]] = []
    for timeline in timelines:
        seen: Counter[str | None] = Counter()
        clock, times = 0.0, {}
        for label, seconds in timeline:
            clock += seconds
            seen[label] += 1
            times[label, seen[label]] = clock
        arrivals.append(times)
    common = [point for point in arrivals[0] if all(point in times for times in arrivals)]
    typical = {point: median_low(times[point] for times in arrivals) for point in common}
    delays: dict[tuple[int, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for rank, times in enumerate(arrivals):
        before = lag_before = 0.0
        for point in common:
            lag = max(0.0, times[point] - typical[point])
            if label := point[0]:
                delay = delays[rank, label.partition(":")[0]]
                delay[0] += times[point] - before
                delay[1] += max(0.0, lag - lag_before)
            before, lag_before = times[point], lag
    return delays
