"""What the standard callbacks, apart from clipping and the average, add to the reference step on a GPU.

One run takes them out for every other step, so that the card's changing clock affects both sides alike.

python -m benchmarks.callback_share
"""

import itertools
import statistics
import tempfile
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.workloads import REFERENCE, write_random_cache
from lightning_cosmos import build
from lightning_cosmos.callbacks import GradClip, PowerEMA

CYCLE = ("refill", "bare", "standard", "bare", "logging")  # logging drains the queue of kernels
WARM_UP, ROUNDS = 5, 5


class Finished(Exception):
    """Ends the run without its checkpoint."""


class Alternate(Callback):
    def __init__(self, standard: list[Callback]) -> None:
        self.standard = standard
        self.step_ends: list[torch.cuda.Event] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == len(self.step_ends):
            return
        self.step_ends.append(torch.cuda.Event(enable_timing=True))
        self.step_ends[-1].record()
        last = trainer.global_step == WARM_UP + ROUNDS * len(CYCLE)
        bare = trainer.global_step >= WARM_UP and CYCLE[trainer.global_step % len(CYCLE)] == "bare" and not last
        trainer.callbacks = [*(c for c in self.standard if not bare or isinstance(c, GradClip | PowerEMA)), self]
        if last:
            raise Finished


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_random_cache(REFERENCE, f"{folder}/cache")
        options = {"data.cache": f"{folder}/cache", "trainer.default_root_dir": f"{folder}/run", "log_level": "WARNING"}
        trainer, model, data = build(REFERENCE.config, REFERENCE.options | options)
        interval, trainer.log_every_n_steps = trainer.log_every_n_steps, len(CYCLE)
        probe = Alternate(list(trainer.callbacks))
        trainer.callbacks.append(probe)
        with suppress(Finished):
            trainer.fit(model, datamodule=data)
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(probe.step_ends[WARM_UP - 1 :])]
    steps = {kind: [ms for ms, its in zip(times, itertools.cycle(CYCLE)) if its == kind] for kind in CYCLE}
    for kind, values in steps.items():
        print(f"{kind:9}{statistics.mean(values):8.1f} ms, standard deviation {statistics.stdev(values):.1f}")
    mean = {kind: statistics.mean(values) for kind, values in steps.items()}
    shipped = (mean["logging"] + mean["refill"] + (interval - 2) * mean["standard"]) / interval
    print(f"Logging every {interval} steps, the callbacks add {shipped / mean['bare'] - 1:.2%}")


if __name__ == "__main__":
    main()
