"""When this process last got further with reading a large file. Watchdogs do not take such a read for a hang.

It is one clock for the process, because the code that opens checkpoints and weights knows no trainer.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_noted_at = float("-inf")
_waits: list[None] = []


def note() -> None:
    global _noted_at
    _noted_at = time.monotonic()


@contextmanager
def waiting_for_others() -> Iterator[None]:
    """Another process is reading for this one. If it hangs, it is for its own watchdog to say so."""
    _waits.append(None)
    try:
        yield
    finally:
        note()
        _waits.pop()


def latest() -> float:
    """On the clock of `time.monotonic`."""
    return time.monotonic() if _waits else _noted_at
