"""Remote files on local disk, once a machine: eight ranks would otherwise fetch and hold eight whole checkpoints."""

import hashlib
import os
import platform
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from lightning_cosmos import storage
from lightning_cosmos.storage import activity


@contextmanager
def keeping_copies() -> Iterator[Path]:
    """This machine's copies stay in this folder while the block lasts."""
    # A folder for each machine: over NFS, a deletion would break another machine's mapping.
    folder = storage.cache_dir("downloads") / platform.node()
    door, mine = FileLock(f"{folder}.lock"), FileLock(folder / f"{uuid.uuid4().hex}.user")
    with door:
        _clear_if_unused(folder)  # copies are not synced, so one from before a power cut may be torn
        mine.acquire()
    try:
        yield folder
    finally:
        with door:
            mine.release()
            _clear_if_unused(folder)


def _clear_if_unused(folder: Path) -> None:
    with suppress(OSError):  # a user is left, or NFS keeps a deleted file that is still mapped
        for user in folder.glob("*.user"):
            with FileLock(user, blocking=False):
                pass
        storage.remove(folder)


@contextmanager
def local_copy(url: str, fetch: Callable[[str, str], object] = storage.copy) -> Iterator[str]:
    """The file's path while the block lasts. What has been mapped from it stays readable afterwards.

    Unless the machine has a copy, `fetch(url, path)` makes one, or raises.
    """
    fs, path = storage.filesystem(url)
    name = hashlib.sha256(os.fsencode(f"{url} {fs.ukey(path)}")).hexdigest()[:24]
    with keeping_copies() as folder:
        copy, partial, turn = (
            folder / name,
            folder / f"{name}{storage.PARTIAL_SUFFIX}",
            FileLock(folder / f"{name}.lock"),
        )
        with activity.waiting_for_others():
            turn.acquire()
        try:
            if not copy.exists():
                fetch(url, str(partial))
                partial.replace(copy)
        finally:
            partial.unlink(missing_ok=True)  # the disk may have room for only one
            turn.release()
        yield str(copy)
