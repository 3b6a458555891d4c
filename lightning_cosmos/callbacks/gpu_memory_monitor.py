from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos.callbacks.every_n import EveryN
from lightning_cosmos.callbacks.window import across_ranks, emit
from lightning_cosmos.errors import log

_GIB = 1 << 30


class GPUMemoryStats(NamedTuple):
    max_active_gib: float
    max_active_pct: float
    max_reserved_gib: float
    max_reserved_pct: float
    num_alloc_retries: int
    num_ooms: int
    power_draw: float | None  # watts; None without NVML


class GPUMemoryMonitor(EveryN):
    """Log each window's peak GPU memory and the power draw under `memory/`, as the highest of any rank.

    Without a GPU it does nothing.

    Args:
        every_n: Optimizer steps between rows. None follows `trainer.log_every_n_steps`.
        device: The GPU to watch. By default the trainer's, or by hand the current one.

    Example::

        monitor = GPUMemoryMonitor()
        monitor.reset_peak_stats()
        model(batch).backward()
        print(monitor)
    """

    _logs_rows = True

    def __init__(self, every_n: int | None = None, *, device: str | None = None) -> None:
        super().__init__(every_n, barrier_after_run=False)
        self._chosen = device
        self._trainer_device: torch.device | None = None
        self._warned = (0, 0)

    @property
    def device(self) -> torch.device | None:
        if not torch.cuda.is_available():
            return None
        device = torch.device(self._chosen or self._trainer_device or "cuda")
        if device.type != "cuda":
            return None
        return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())

    @property
    def device_name(self) -> str | None:
        return torch.cuda.get_device_name(self.device) if self.device else None

    @property
    def device_index(self) -> int | None:
        return self.device.index if self.device else None

    @property
    def device_capacity_gib(self) -> float:
        return torch.cuda.get_device_properties(self.device).total_memory / _GIB if self.device else 0.0

    def get_peak_stats(self) -> GPUMemoryStats | None:
        """The peaks since the last reset; None without a GPU. Warns of new allocator retries and failures."""
        if (device := self.device) is None:
            return None
        stats = torch.cuda.memory_stats(device)
        active, reserved = (stats.get(f"{kind}_bytes.all.peak", 0) / _GIB for kind in ("active", "reserved"))
        retries, failures = stats.get("num_alloc_retries", 0), stats.get("num_ooms", 0)
        if retries > self._warned[0] or failures > self._warned[1]:
            log.warning(
                f"{device} has had {retries} allocation retries and {failures} out-of-memory errors. "
                "A smaller batch or activation checkpointing leaves more room."
            )
        self._warned = (retries, failures)
        try:
            watts = torch.cuda.power_draw(device) / 1000
        except Exception:  # NVML is missing, or the card does not report power
            watts = None
        percent = 100 / self.device_capacity_gib
        return GPUMemoryStats(active, active * percent, reserved, reserved * percent, retries, failures, watts)

    def reset_peak_stats(self) -> None:
        if self.device and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(self.device)

    def __str__(self) -> str:
        if (stats := self.get_peak_stats()) is None:
            return "No GPU in use"
        return (
            f"{self.device_name} ({self.device}, {self.device_capacity_gib:.1f} GiB): peak "
            f"{stats.max_active_gib:.2f} GiB active ({stats.max_active_pct:.0f}%), "
            f"{stats.max_reserved_gib:.2f} GiB reserved ({stats.max_reserved_pct:.0f}%)"
            + ("" if stats.power_draw is None else f", {stats.power_draw:.0f} W")
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._trainer_device = trainer.strategy.root_device
        if self.device and trainer.is_global_zero:
            log.info(str(self))
        self.reset_peak_stats()

    def every_n_impl(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, iteration: int
    ) -> None:
        if (stats := self.get_peak_stats()) is None:
            return
        self.reset_peak_stats()
        highest = across_ranks(trainer, [-1 if value is None else value for value in stats], "MAX")
        row = {f"memory/{name}": value for name, value in zip(stats._fields, highest, strict=True) if value >= 0}
        emit(trainer, row, iteration)
