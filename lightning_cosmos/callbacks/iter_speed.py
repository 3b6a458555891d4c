import time
from typing import Any

import torch
import yaml
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos import contracts, storage
from lightning_cosmos.callbacks.timing import PauseAware, synchronize
from lightning_cosmos.callbacks.window import WindowedCallback, across_ranks, as_scalar, emit
from lightning_cosmos.errors import log, require
from lightning_cosmos.storage import uploads

# Dense FLOP/s in bf16 and in float32, by a part of the name. Lightning's table lacks these, or has their sparse peaks.
_PEAKS = {"H100 NVL": (835e12, 60e12), "H200 NVL": (835e12, 60e12), "H200": (989e12, 67e12)}


class IterSpeed(PauseAware, WindowedCallback):
    """Print the first updates one by one, then report seconds per iteration and throughput.

    Time spent on validation, checkpoints and previews is left out, and logged apart. Tokens per second and MFU are
    added if the module has `tokens_per_batch` and `flops_per_batch`, each a number or a method that takes the batch.

    Args:
        every_n: Optimizer steps between reports. None follows `trainer.log_every_n_steps`.
        hit_thres: Warm-up updates of a process. They are printed, synchronized, and left out of the reports.
        save_dir: A path or URL that also gets reports as YAML files.
        save_every_log_n: Reports between those files.
        peak_flops: One device's peak FLOP/s, for MFU. Known GPUs need none.
        batch_size_fn: Gives a batch's number of samples, if that is not the length of its first tensor.

    Example::

        Trainer(callbacks=[IterSpeed(every_n=100)])
    """

    def __init__(
        self,
        every_n: int | None = None,
        hit_thres: int = 5,
        *,
        save_dir: str | None = None,
        save_every_log_n: int = 10,
        peak_flops: float | None = None,
        batch_size_fn: contracts.BatchSizeFn | None = None,
    ) -> None:
        super().__init__(every_n)
        require(hit_thres >= 0, f"IterSpeed: hit_thres is {hit_thres}; use 0 or more.")
        require(save_every_log_n >= 1, f"IterSpeed: save_every_log_n is {save_every_log_n}; use 1 or more.")
        self.hit_thres = hit_thres
        self.save_dir = save_dir
        self.save_every_log_n = save_every_log_n
        self.peak_flops = peak_flops
        self.batch_size_fn = batch_size_fn or contracts.batch_size
        self._hits = 0
        self._reported: list[str] = []
        self._restart_clock(0)

    def _restart_clock(self, iteration: int) -> None:
        self._since = (iteration, time.perf_counter())
        self._work = {"samples": 0.0, "tokens": 0.0, "flops": 0.0}
        self._pauses: dict[str, float] = {}
        self._pause: tuple[str, float] | None = None

    def pause(self, trainer: Trainer, reason: str) -> None:
        synchronize(trainer)  # work still queued belongs to training
        self.resume(trainer)
        self._pause = (reason, time.perf_counter())

    def resume(self, trainer: Trainer) -> None:
        if self._pause:
            reason, start = self._pause
            self._pauses[reason] = self._pauses.get(reason, 0.0) + time.perf_counter() - start
            self._pause = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._hits = 0
        self._reported = [name for name in ("tokens", "flops") if getattr(pl_module, f"{name}_per_batch", None)]
        self._restart_clock(trainer.global_step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.resume(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._counts_samples:
            self._count(pl_module, batch)
        if self._hits < self.hit_thres and (iteration := trainer.global_step) > self._iteration:
            self._hits += 1
            seconds = self._training_seconds(trainer)
            if trainer.is_global_zero and self.interval(trainer):
                hits = f"warm-up, hit counter {self._hits}/{self.hit_thres}"
                log.info(f"Iteration {iteration}: {hits}{_loss_text(trainer, outputs)}, {seconds:.2f} s")
            self._restart_clock(iteration)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def _count(self, module: LightningModule, batch: Any) -> None:
        size = self.batch_size_fn(batch)
        self._window.count("samples", size)
        self._work["samples"] += size
        for name in self._reported:
            amount = getattr(module, f"{name}_per_batch")
            self._work[name] += amount(batch) if callable(amount) else amount

    def _training_seconds(self, trainer: Trainer) -> float:
        synchronize(trainer)
        self.resume(trainer)
        return time.perf_counter() - self._since[1] - sum(self._pauses.values())

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        if not (updates := iteration - self._since[0]):  # still warming up
            return
        seconds = self._training_seconds(trainer)
        seconds, samples, tokens, flops = across_ranks(trainer, [seconds, *self._work.values()])
        seconds /= trainer.world_size
        self._samples_before += round(self._window.close(trainer)["samples"].sum)
        speed = seconds / updates
        row = {
            "timer/iter_speed": speed,
            "sample_counter": self._samples_before,
            "throughput/samples_per_sec": samples / seconds,
            **{f"timer/{reason}": spent for reason, spent in self._pauses.items()},
        }
        if tokens:
            row["throughput/tokens_per_sec"] = tokens / seconds
        if flops and (peak := self.peak_flops or _known_peak(trainer)):
            row["throughput/mfu"] = flops / seconds / trainer.world_size / peak
        self._restart_clock(iteration)
        emit(trainer, row, iteration)
        if not trainer.is_global_zero:
            return
        rate = f"{speed:.3g} s per iteration, {samples / seconds:,.{0 if samples > 100 * seconds else 2}f} samples/s"
        log.info(f"Iteration {iteration}: {rate}{_loss_text(trainer, outputs)}")
        if self.save_dir and (iteration // self.interval(trainer)) % self.save_every_log_n == 0:
            path = storage.join(self.save_dir, "IterSpeed", f"{contracts.iteration_name(iteration)}.yaml")
            uploads.put(path, yaml.safe_dump({"iter_speed": speed, "iteration": iteration}).encode())


def _loss_text(trainer: Trainer, outputs: Any) -> str:
    loss = contracts.step_loss(outputs)
    return "" if loss is None else f", loss {float(as_scalar(loss)) * trainer.accumulate_grad_batches:.4g}"


def _known_peak(trainer: Trainer) -> float | None:
    device = trainer.strategy.root_device
    if device.type != "cuda":
        return None
    is_half, name = "16" in trainer.precision, torch.cuda.get_device_name(device)
    for part, (bf16, float32) in _PEAKS.items():
        if part in name:
            uses_tf32 = torch.get_float32_matmul_precision() != "highest"
            return bf16 if is_half else bf16 / 2 if uses_tf32 else float32
    return get_available_flops(device, torch.bfloat16 if is_half else torch.float32)
