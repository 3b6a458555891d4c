import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_cosmos.callbacks.every_n import ScopedCallback, callbacks_of
from lightning_cosmos.errors import require
from lightning_cosmos.storage import activity

EXIT_CODE = 124  # as timeout(1)
_STDERR = 2  # a notebook's sys.stderr has no descriptor


class Watchdog(ScopedCallback):
    """End a job that has stopped making progress, printing every thread's stack first. The exit code is 124.

    It is armed from set-up on, so it also catches a hang before the first step. Downloading or verifying a checkpoint
    counts as progress.

    Args:
        timeout: Seconds allowed without a finished batch. Leave room for loading and compiling the model.
    """

    def __init__(self, timeout: float = 1800.0) -> None:
        super().__init__()
        require(timeout > 0, f"Watchdog: timeout is {timeout}; use a positive number of seconds.")
        self.timeout = timeout
        self._fed_at = 0.0

    def feed(self, *_: Any, **__: Any) -> None:
        """Start the timeout again."""
        self._fed_at = time.monotonic()

    on_train_start = on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = feed

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.feed()
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=(trainer, stop), name="cosmos-watchdog", daemon=True)
        thread.start()
        self.resources.callback(thread.join)
        self.resources.callback(stop.set)

    def _watch(self, trainer: Trainer, stop: threading.Event) -> None:
        while (left := max(self._fed_at, activity.latest()) + self.timeout - time.monotonic()) > 0:
            # If the hung call holds the GIL, this thread never wakes; faulthandler's needs no GIL.
            faulthandler.dump_traceback_later(min(left, 1e6) + 5, file=_STDERR, exit=True)
            stopped = stop.wait(min(left, 1.0))
            faulthandler.cancel_dump_traceback_later()
            if stopped:
                return
        message = (
            f"\nWatchdog: rank {trainer.global_rank} made no progress for {self.timeout:g} s after iteration "
            f"{trainer.global_step}; ending the job. If this is no hang, raise the timeout (--watchdog.timeout).\n"
        )
        with suppress(OSError):  # in one piece, or the ranks' stacks would be shuffled word by word
            os.write(_STDERR, f"{message}{_all_stacks()}".encode())
        if trainer.world_size > 1:
            time.sleep(1)  # the other ranks are about to print their stacks
        with suppress(Exception):
            for worker in multiprocessing.active_children():
                worker.kill()
            if trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(signal.SIGKILL)
        os._exit(EXIT_CODE)


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"\nThread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )


def feed_watchdogs(trainer: Trainer) -> None:
    """For long work between batches that has a time limit of its own."""
    for watchdog in callbacks_of(trainer, Watchdog):
        watchdog.feed()
