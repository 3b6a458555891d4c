"""Calls to a store that may fail or freeze: in the background, within a time limit, or until they succeed."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Generic, TypeVar

from lightning_cosmos.errors import RunError, brief

T = TypeVar("T")
Progress = Callable[[], None]  # called after each block; it may raise to cancel

_SETBACKS = 3


class Background(Generic[T]):
    """A call in a daemon thread: unlike an executor's, one that is stuck on a frozen store cannot block the exit."""

    def __init__(self, function: Callable[[], T], thread_name: str) -> None:
        self.error: BaseException | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(function,), name=thread_name, daemon=True)
        self._thread.start()

    def _run(self, function: Callable[[], T]) -> None:
        try:
            self._result = function()
        except BaseException as error:
            self.error = error
        self._ended.set()

    def done(self, wait_seconds: float | None) -> bool:
        if not self._ended.wait(wait_seconds):  # not `join`: after Ctrl-C in that, Python takes the thread for ended
            return False
        self._thread.join()  # a thread that is still freeing tensors when Python exits aborts the process
        return True

    def result(self) -> T:
        if self.error is not None:
            raise self.error
        return self._result


def within(seconds: float, function: Callable[[], T]) -> T:
    """Call `function`, and raise TimeoutError rather than wait longer than `seconds` for it."""
    call = Background(function, "cosmos-storage")
    if not call.done(seconds):
        raise TimeoutError(f"no answer within {seconds:g} s")
    return call.result()


def persist(job: Callable[[Progress], T], timeout: float) -> T:
    """Retry until `job` has failed for `timeout` seconds without progress. One that keeps moving may take longer.

    An attempt that fails no further on than an earlier one counts as progress only a few times, or a disk that fills
    up halfway would be tried for ever.
    """
    failing_since, moved_at, delay, cancelled = None, 0.0, 0.25, False
    blocks = furthest = setbacks = 0

    def progress() -> None:
        nonlocal moved_at, blocks
        if cancelled:  # its buffers may hold a later checkpoint by now
            raise CancelledError
        moved_at, blocks = time.monotonic(), blocks + 1

    while True:
        moved_at, blocks = time.monotonic(), 0
        call = Background(lambda: job(progress), "cosmos-checkpoint-io")
        while not call.done(0.1):
            if cancelled := time.monotonic() - moved_at > timeout:
                raise RunError(f"no progress for {timeout:g} s")
        if (error := call.error) is None:
            return call.result()
        if blocks:
            setbacks, furthest = (0, blocks) if blocks > furthest else (setbacks + 1, furthest)
        if failing_since is None or (blocks and setbacks <= _SETBACKS):
            failing_since, delay = moved_at, 0.25
        if not isinstance(error, Exception) or time.monotonic() + delay - failing_since > timeout:
            raise RunError(brief(error)) from error
        time.sleep(delay)
        delay = min(2 * delay, 10.0)
