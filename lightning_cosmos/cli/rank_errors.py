"""Ranks that share a terminal and fail alike report it once. They may have no process group to agree over."""

import os
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from lightning_cosmos import storage

_STARTED = time.time()


def is_news(message: str) -> bool:
    """False if another rank of this job has written the same to the same stream."""
    if "MASTER_PORT" not in os.environ:  # Lightning has taken WORLD_SIZE away by now
        return True
    with suppress(OSError):
        stream, said = os.fstat(2), Path(storage.cache_dir("errors"), "last")
        report = ascii((os.environ["MASTER_PORT"], stream.st_dev, stream.st_ino, message))
        with FileLock(f"{said}.lock", timeout=5):
            if said.exists() and said.stat().st_mtime > _STARTED and said.read_text() == report:
                return False
            said.write_text(report)
    return True
