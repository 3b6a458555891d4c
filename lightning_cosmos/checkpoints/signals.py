"""Stop requests. A handler only takes note; the ranks agree on it between steps."""

import os
import re
import signal
import subprocess
import threading
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from lightning_cosmos import internals
from lightning_cosmos.errors import log

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))
DATA_FAILED = 1000  # outranks every signal


class StopRequests:
    def __init__(self, trainer: Trainer, group: Any, resources: ExitStack) -> None:
        self._trainer, self._group = trainer, group
        self._environment = internals.cluster_environment(trainer)
        slurm = self._environment if isinstance(self._environment, SLURMEnvironment) else None
        self._requeue_signal = slurm.requeue_signal if slurm and slurm.auto_requeue else None
        self._received = 0
        self._process = os.getpid()
        if threading.current_thread() is not threading.main_thread():
            return
        resources.enter_context(internals.without_lightning_signal_handlers(trainer))
        for number in {*STOP_SIGNALS, *filter(None, [self._requeue_signal])}:
            previous = signal.signal(number, self._take_note)
            resources.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)

    def _take_note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a loader worker inherits the handler
            return
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = self._received or number
        hint = " Press Ctrl-C again to stop without saving." if number == signal.SIGINT else ""
        with suppress(OSError):  # not through logging, whose lock the interrupted code may hold
            os.write(2, f"\n{signal.Signals(number).name}: finishing this step, then saving.{hint}\n".encode())

    def agreed(self, data_failed: bool = False) -> int:
        """Any rank's signal or `DATA_FAILED`, or 0. Every rank must call it. It never waits for a GPU."""
        reason = DATA_FAILED if data_failed else self._received
        if self._trainer.world_size == 1:
            return reason
        flag = torch.tensor(reason)
        dist.all_reduce(flag, dist.ReduceOp.MAX, self._group)
        return int(flag)

    def exit(self, number: int) -> NoReturn:
        if number == self._requeue_signal and self._trainer.is_global_zero:
            _requeue()
        # Lightning's launcher answers a child's non-zero exit with SIGKILL for rank 0, which reports for the job.
        child = isinstance(self._environment, LightningEnvironment) and self._trainer.local_rank > 0
        raise SystemExit(0 if child else 128 + number)


def _requeue() -> None:
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    job = f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}" if array else os.environ.get("SLURM_JOB_ID", "")
    try:
        if not re.fullmatch(r"[0-9_]+", job):
            raise OSError(f"{job!r} is no job id")
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
        log.info(f"Requeued SLURM job {job}.")
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(f"cannot requeue the SLURM job ({error}). Submit it again to resume.")
