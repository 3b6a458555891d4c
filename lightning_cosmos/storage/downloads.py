"""Remote files on local disk, once a machine: eight ranks would otherwise fetch and hold eight whole checkpoints."""

import fcntl
import hashlib
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from lightning_cosmos import storage

_USERS = "users.lock"


@contextmanager
def keeping_copies() -> Iterator[tuple[Path, bool]]:
    """This machine's copies stay while the block lasts. Gives their folder, and whether they can be shared."""
    # A folder for each machine: over NFS, a deletion would break another machine's mapping.
    folder = storage.cache_dir("downloads") / platform.node()
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / _USERS, "a+") as users:
        try:
            yield folder, _lock(users, fcntl.LOCK_SH)
        finally:
            if _lock(users, fcntl.LOCK_EX | fcntl.LOCK_NB):  # the last to leave also clears what killed ones left
                _empty(folder)


@contextmanager
def local_copy(url: str) -> Iterator[str]:
    """The file's path while the block lasts. What has been mapped from it stays readable afterwards."""
    fs, path = storage.filesystem(url)
    name = hashlib.sha256(os.fsencode(f"{url} {fs.ukey(path)}")).hexdigest()[:24]
    with keeping_copies() as (folder, shared):
        if not shared:  # a file system without locks
            with tempfile.TemporaryDirectory(dir=folder) as private:
                storage.copy(url, f"{private}/{name}")
                yield f"{private}/{name}"
            return
        with open(folder / f"{name}.lock", "a+") as turn:
            _lock(turn, fcntl.LOCK_EX)
            if not (folder / name).exists():
                storage.copy(url, folder / name)
        yield str(folder / name)


def _lock(file: IO[str], mode: int) -> bool:
    with suppress(OSError):
        fcntl.flock(file, mode)
        return True
    return False


def _empty(folder: Path) -> None:
    for entry in folder.iterdir():
        if entry.name != _USERS:
            with suppress(OSError):  # NFS keeps a hidden name for a deleted file that is still mapped
                storage.remove(entry)
