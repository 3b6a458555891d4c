"""Remote files on local disk, once a machine: eight ranks would otherwise fetch and hold eight whole checkpoints."""

import hashlib
import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from lightning_cosmos import storage


@contextmanager
def keeping_copies() -> Iterator[Path]:
    """This machine's copies stay in this folder while the block lasts."""
    # A folder for each machine: over NFS, a deletion would break another machine's mapping.
    folder = storage.cache_dir("downloads") / platform.node()
    door, mine = FileLock(f"{folder}.lock"), FileLock(folder / f"{uuid.uuid4().hex}.user")
    with door:
        mine.acquire()
    try:
        yield folder
    finally:
        with door, suppress(OSError):  # a user is left, or NFS keeps a deleted file that is still mapped
            mine.release()
            for user in folder.glob("*.user"):  # the last to leave also clears what killed ones left
                with FileLock(user, blocking=False):
                    pass
            storage.remove(folder)


@contextmanager
def local_copy(url: str) -> Iterator[str]:
    """The file's path while the block lasts. What has been mapped from it stays readable afterwards."""
    fs, path = storage.filesystem(url)
    name = hashlib.sha256(os.fsencode(f"{url} {fs.ukey(path)}")).hexdigest()[:24]
    with keeping_copies() as folder:
        with FileLock(folder / f"{name}.lock"):
            if not (folder / name).exists():
                storage.copy(url, folder / name)
        yield str(folder / name)
