import pickle
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos import internals, storage
from lightning_cosmos.callbacks.every_n import EveryN
from lightning_cosmos.errors import log
from lightning_cosmos.storage import uploads


class MemorySnapshot(EveryN):
    """Write the CUDA allocator's history, periodically and when memory runs out. Without a GPU it does nothing.

    The files, `memory_snapshot/iteration_N/rankR_memory_snapshot.pickle`, open in PyTorch's memory viewer.

    Args:
        every_n: Optimizer steps between snapshots; 0 writes one only when memory runs out.
        save_dir: A path or URL. By default the trainer's `default_root_dir`.
        target_ranks: The ranks that write periodic snapshots. Any rank that runs out of memory writes one.
        max_entries: The most recent allocations and frees to keep.
    """

    def __init__(
        self,
        every_n: int = 0,
        *,
        save_dir: str | None = None,
        target_ranks: Sequence[int] = (0,),
        max_entries: int = 100_000,
    ) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self.save_dir = save_dir
        self.target_ranks = tuple(target_ranks)
        self.max_entries = max_entries

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.strategy.root_device.type == "cuda":
            internals.record_allocations(self.max_entries)
            self.resources.callback(internals.record_allocations, None)

    def _write(self, trainer: Trainer, iteration: int) -> None:
        if trainer.strategy.root_device.type == "cuda":
            name = f"iteration_{iteration}/rank{trainer.global_rank}_memory_snapshot.pickle"
            path = storage.join(self.save_dir or trainer.default_root_dir, "memory_snapshot", name)
            uploads.put(path, pickle.dumps(internals.allocation_snapshot()))
            log.info(f"Memory snapshot: {path}")

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        if trainer.global_rank in self.target_ranks:
            self._write(trainer, iteration)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, torch.OutOfMemoryError):
            self._write(trainer, trainer.global_step)
            uploads.flush()
        super().on_exception(trainer, pl_module, exception)
