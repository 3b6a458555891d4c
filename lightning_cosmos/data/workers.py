import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any


def shield_worker(worker_id: int = 0) -> None:
    """A `worker_init_fn` that lets a loader worker outlive a signal sent to the whole job, which still needs batches.

    A SIGTERM from its own parent, which is how a loader ends a stuck worker, still ends it.
    """
    if not hasattr(signal, "SIGUSR1"):
        return
    for number in (signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):  # macOS cannot tell who sent a signal
        return
    parent = os.getppid()

    def wait_for_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
            pass
        os._exit(0)

    signal.signal(signal.SIGTERM, lambda *_: None)  # for threads that were started before the mask
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait_for_parent, daemon=True).start()


def notice_deaths_when_reading() -> None:
    """torch's handler raises in the middle of whatever step is running. A loader also notices when it next waits."""
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(signal.SIGCHLD)
        if callable(handler) and getattr(handler, "func", None) is not _without_raising:
            signal.signal(signal.SIGCHLD, partial(_without_raising, handler))


def _without_raising(handler: Callable[..., Any], *arguments: Any) -> None:
    with suppress(RuntimeError):
        handler(*arguments)
