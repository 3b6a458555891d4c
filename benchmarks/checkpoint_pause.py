"""How long training stands still for a full 2B checkpoint: Checkpointer, then Lightning's own save of the same state.

python -m benchmarks.checkpoint_pause [FOLDER]    (needs 35 GB there, and 100 GB of memory for Lightning's save)
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from benchmarks.workloads import REFERENCE, write_random_cache
from lightning_cosmos import build
from lightning_cosmos.loggers import load_metrics

SAVE_AT = 40


class StockSave(Callback):
    """Waits until our checkpoint is complete, reads our figures, and then times the stock save."""

    def __init__(self, run: Path) -> None:
        self.run = run

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        ours = self.run / "checkpoints" / f"iter_{SAVE_AT:09d}.ckpt"
        if trainer.global_step == SAVE_AT:
            self.saved_at = time.monotonic()
        if not ours.exists() or trainer.global_step <= SAVE_AT + 10:
            return
        rows = load_metrics(self.run)
        pause = sum(row.get("timer/checkpoint", 0) for row in rows)
        size, peak = ours.stat().st_size, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"{torch.cuda.get_device_name()}; checkpoint of {size / 2**30:.1f} GiB")
        print(f"Checkpointer: pause {pause:.2f} s, verified {time.monotonic() - self.saved_at:.0f} s later")
        print(f"Peak resident memory of the process: {peak / 2**30:.1f} GiB, {peak / size:.2f} x the checkpoint")
        print("Seconds per step:", {row["global_step"]: round(row.get("timer/iter_speed", 0), 3) for row in rows[::2]})
        sys.stdout.flush()
        ours.unlink()
        trainer.strategy.checkpoint_io = TorchCheckpointIO()
        torch.cuda.synchronize()
        began = time.monotonic()
        trainer.save_checkpoint(self.run / "stock.ckpt")
        stock = time.monotonic() - began
        print(f"Stock save: pause {stock:.1f} s; ours is {pause / stock:.3f} of that")
        raise SystemExit(0)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else os.getcwd()) as folder:
        write_random_cache(REFERENCE, f"{folder}/cache")
        options = {"data.cache": f"{folder}/cache", "trainer.default_root_dir": f"{folder}/run", "log_level": "WARNING"}
        # Short eager steps: the state is the same, and the benchmark starts sooner.
        options |= {"model.compile": False, "data.batch_size": 2, "trainer.accumulate_grad_batches": 2}
        trainer, model, data = build(REFERENCE.config, {**options, "checkpoint.every_n": SAVE_AT})
        saver = trainer.checkpoint_callback
        saver.is_due = lambda trainer, iteration: iteration == SAVE_AT  # one save, however slow the disk
        trainer.callbacks.insert(0, StockSave(Path(folder, "run")))
        trainer.fit(model, datamodule=data)


if __name__ == "__main__":
    main()
