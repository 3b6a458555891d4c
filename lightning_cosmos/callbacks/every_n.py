"""The clock that every callback here runs on: finished optimizer steps."""

from contextlib import ExitStack
from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_cosmos import internals
from lightning_cosmos.errors import require
from lightning_cosmos.loggers.jsonl import JSONLLogger
from lightning_cosmos.storage import uploads

T = TypeVar("T")


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    """The trainer's callbacks of one class, in the order that they run."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


class ScopedCallback(Callback):
    """Whatever a subclass puts in `resources` is released when the run ends, by an exception too."""

    def __init__(self) -> None:
        self.resources = ExitStack()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.resources.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.resources.close()

    def __getstate__(self) -> dict[str, Any]:
        # Lightning lends each callback two bound methods of the module; they would drag the whole run along.
        state = {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")}
        return {**state, "resources": ExitStack()}


class EveryN(ScopedCallback):
    """Base class for periodic work, counted in optimizer steps whatever the accumulation.

    Args:
        every_n: Run when `(iteration // step_size) % every_n == 0`. None follows `trainer.log_every_n_steps`, and 0
            never runs.
        step_size: Optimizer steps that count as one.
        barrier_after_run: Wait for all ranks after each run.
        run_at_start: Also run at iteration 1.

    Example::

        class Hello(EveryN):
            def every_n_impl(self, trainer, pl_module, outputs, batch, iteration):
                trainer.print(f"{iteration} updates done")
    """

    _logs_rows = False  # beside those of `self.log`, which must then count steps the same way

    def __init__(
        self, every_n: int | None = None, step_size: int = 1, barrier_after_run: bool = True, run_at_start: bool = False
    ) -> None:
        super().__init__()
        name = type(self).__name__
        require(every_n is None or every_n >= 0, f"{name}: the interval is {every_n}; use 0 (never) or more steps.")
        require(step_size >= 1, f"{name}: step_size is {step_size}; use 1 or more.")
        self.every_n = every_n
        self.step_size = step_size
        self.barrier_after_run = barrier_after_run
        self.run_at_start = run_at_start
        self._iteration = 0

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        """The periodic work, on every rank. `outputs` and `batch` are those of the update's last micro-batch."""
        raise NotImplementedError(f"{type(self).__name__} must define every_n_impl.")

    def interval(self, trainer: Trainer) -> int:
        return trainer.log_every_n_steps if self.every_n is None else self.every_n  # type: ignore[attr-defined]

    def is_due(self, trainer: Trainer, iteration: int) -> bool:
        every_n = self.interval(trainer)
        return every_n > 0 and ((iteration // self.step_size) % every_n == 0 or (self.run_at_start and iteration == 1))

    def check_start(self, trainer: Trainer) -> None:
        """Raise to refuse the restored run, before any callback has changed its files."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for callback in callbacks_of(trainer, EveryN):
            callback.check_start(trainer)
        self._iteration = trainer.global_step
        self.resources.callback(uploads.flush)
        if self._logs_rows:
            self.resources.enter_context(internals.self_log_at_global_step(trainer))
        for logger in trainer.loggers:
            if isinstance(logger, JSONLLogger):
                logger.rewind(trainer.global_step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Under manual optimization one batch can take several steps, and jump over the one that is due.
        previous, iteration = self._iteration, trainer.global_step
        self._iteration = iteration
        for step in range(previous + 1, iteration + 1):
            if self.is_due(trainer, step):
                self.every_n_impl(trainer, pl_module, outputs, batch, iteration)
                if self.barrier_after_run:
                    trainer.strategy.barrier()
                return
