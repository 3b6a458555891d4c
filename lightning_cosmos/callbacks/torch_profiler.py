import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos import storage
from lightning_cosmos.callbacks.every_n import EveryN
from lightning_cosmos.callbacks.timing import synchronize
from lightning_cosmos.storage import uploads

_WARM_UP_STEPS = 3


class TorchProfiler(EveryN):
    """Trace one optimizer step, after 3 of warm-up, into `torch_trace/iteration_N/rankR_trace.json.gz`.

    Args:
        profile_freq: Optimizer steps between traces.
        save_dir: A path or URL. By default the trainer's `default_root_dir`.
        target_ranks: The ranks that trace.
        record_shapes: Record the shapes of operators' inputs.
        profile_memory: Record allocations.
        with_stack: Record Python stacks.
    """

    # torch allows one profiler a process, and it cannot be pickled.
    _running: ClassVar[tuple["TorchProfiler", torch.profiler.profile] | None] = None

    def __init__(
        self,
        profile_freq: int = 100,
        *,
        save_dir: str | None = None,
        target_ranks: Sequence[int] = (0,),
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
    ) -> None:
        super().__init__(profile_freq, barrier_after_run=False)
        self.save_dir = save_dir
        self.target_ranks = tuple(target_ranks)
        self.options = {"record_shapes": record_shapes, "profile_memory": profile_memory, "with_stack": with_stack}

    @property
    def _profiler(self) -> torch.profiler.profile | None:
        running = TorchProfiler._running
        return running[1] if running and running[0] is self else None

    def _stop(self) -> None:
        if (profiler := self._profiler) is not None:
            TorchProfiler._running = None
            profiler.stop()

    def _advance(self, trainer: Trainer) -> None:
        if (profiler := self._profiler) is not None:
            profiler.step()
        elif self.every_n and trainer.global_rank in self.target_ranks and TorchProfiler._running is None:
            steps_before = self.every_n - trainer.global_step % self.every_n - 1
            if steps_before <= _WARM_UP_STEPS:
                actions = torch.profiler.ProfilerAction
                profiler = torch.profiler.profile(
                    schedule=lambda step: actions.WARMUP if step < steps_before else actions.RECORD,
                    acc_events=True,
                    **self.options,  # type: ignore[arg-type]
                )
                profiler.start()
                TorchProfiler._running = (self, profiler)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.resources.callback(self._stop)
        self._advance(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        steps = trainer.global_step - self._iteration
        for _ in range(steps - 1):
            self._advance(trainer)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if steps:
            self._advance(trainer)

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        if (profiler := self._profiler) is None:
            return
        synchronize(trainer)
        self._stop()
        name = f"rank{trainer.global_rank}_trace.json.gz"
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(f"{folder}/{name}")
            root = self.save_dir or trainer.default_root_dir
            target = storage.join(root, "torch_trace", f"iteration_{iteration}", name)
            uploads.put(target, Path(folder, name).read_bytes())
