"""What GradClip, IterSpeed and LossRecord cost beside a trivial model on a CPU, in time and in memory.

python -m benchmarks.callback_cost
"""

import logging
import resource
import statistics
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_cosmos.callbacks import GradClip, IterSpeed, LossRecord
from lightning_cosmos.runs.wiring import quiet_libraries


class Trivial(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Linear(8, 1)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return (self.net(batch) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class PeakMemory(Callback):
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in (10_000, 50_000, 100_000):
            print(f"step {trainer.global_step:7}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.1f} MiB")


def microseconds_a_step(steps: int, **options: Any) -> float:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer, batch = Trainer(accelerator="cpu", max_steps=steps, **quiet, **options), torch.randn(4, 8)
    began = time.perf_counter()
    trainer.fit(Trivial(), (batch for _ in range(steps)))
    return 1e6 * (time.perf_counter() - began) / steps


def ours() -> list[Callback]:
    return [GradClip(), IterSpeed(), LossRecord()]


def main() -> None:
    quiet_libraries()
    logging.getLogger("lightning_cosmos").setLevel(logging.WARNING)
    pairs = [  # short and in turn, so that both sides meet the same changes in the machine's speed
        (microseconds_a_step(1000, gradient_clip_val=1.0), microseconds_a_step(1000, callbacks=ours()))
        for _ in range(21)
    ]
    bare, with_ours = (statistics.median(times) for times in zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles(second / first for first, second in pairs)
    print(f"gradient_clip_val {bare:.0f} us a step, our three {with_ours:.0f} us")
    print(f"ratio of each pair: median {ratio:.2f}, quartiles {low:.2f} and {high:.2f}")
    microseconds_a_step(100_000, callbacks=[*ours(), PeakMemory()])


if __name__ == "__main__":
    main()
