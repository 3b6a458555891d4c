"""Listing a data folder in a second process, while the first spends its seconds importing torch and Lightning."""

import multiprocessing
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from lightning_cosmos import storage
from lightning_cosmos.storage.reading import Skipped, list_files

_under_way: dict[str, tuple[BaseProcess, Connection]] = {}


def start_listing(root: str) -> None:
    """Call it before any thread exists, because it forks."""
    if sys.platform != "linux" or not storage.is_local(root):
        return
    context, root = multiprocessing.get_context("fork"), storage.normalize(root)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_listing, args=(root, receiver, sender), daemon=True)
    process.start()
    sender.close()
    _under_way[root] = process, receiver


def _send_listing(root: str, receiver: Connection, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    receiver.close()  # so that sending fails, rather than waits, if the parent is killed
    with suppress(Exception):  # the parent then lists it again, and reports the error
        sender.send(list_files(root))


def listing(root: str) -> tuple[dict[str, str], list[Skipped]]:
    """What `list_files` gives. An early listing serves once, and one of another folder is dropped."""
    found = None
    while _under_way:
        listed, (process, receiver) = _under_way.popitem()
        with receiver, suppress(EOFError, OSError):
            found = receiver.recv() if listed == root else found
        process.kill()
        process.join()
    return found or list_files(root)
