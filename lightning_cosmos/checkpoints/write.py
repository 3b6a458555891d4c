"""Writing a checkpoint from all ranks, with retries inside a time limit."""

import json
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Generic, TypeVar

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import FORMAT_VERSION, VERSION_KEY, Progress, write_file
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.checkpoints.shards import CHECKSUMS_FILE, META_FILE, Share, shard_file
from lightning_cosmos.errors import RunError, brief

T = TypeVar("T")

DEFAULT_TIMEOUT = 120.0


class _Attempt(Generic[T]):
    def __init__(self, job: Callable[[Progress], T]) -> None:
        self.moved_at = time.monotonic()
        self.cancelled = False
        self.call = storage.Background(lambda: job(self._progress), "cosmos-checkpoint-io")

    def _progress(self) -> None:
        if self.cancelled:  # its buffers may hold a later checkpoint by now
            raise CancelledError
        self.moved_at = time.monotonic()


def persist(job: Callable[[Progress], T], timeout: float) -> T:
    """Retry for `timeout` seconds after the first failure. A slow attempt may take longer, if it keeps moving."""
    failing_since = None
    delay = 0.25
    while True:
        attempt = _Attempt(job)
        while not attempt.call.done(0.1):
            if time.monotonic() - attempt.moved_at > timeout:
                attempt.cancelled = True
                raise RunError(f"no progress for {timeout:g} s")
        if (error := attempt.call.error) is None:
            return attempt.call.result()
        failing_since = failing_since or attempt.moved_at
        if not isinstance(error, Exception) or time.monotonic() + delay - failing_since > timeout:
            raise RunError(brief(error)) from error
        time.sleep(delay)
        delay = min(2 * delay, 10.0)


def write_checkpoint(share: Share, path: str, ranks: Ranks, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Every rank must call it, and all raise RunError if any fails."""
    meta = {**(share.meta or {}), VERSION_KEY: FORMAT_VERSION}
    if not share.sharded:
        ranks.first(lambda: persist(lambda progress: write_file(meta, path, progress), timeout))
        return

    def write_shard() -> tuple[int, int] | None:
        if share.index is None:
            return None
        file = storage.join(path, shard_file(share.index))
        return share.index, persist(lambda progress: write_file(share.pieces, file, progress), timeout)

    def commit(progress: Progress) -> None:
        for index in range(len(checksums)):  # fails if the ranks do not share this file system
            if not storage.exists(storage.join(path, shard_file(index))):
                raise FileNotFoundError(f"rank 0 cannot see {shard_file(index)}; all ranks must share the folder")
            progress()
        storage.write_bytes(storage.join(path, CHECKSUMS_FILE), json.dumps(checksums).encode())
        write_file(meta, storage.join(path, META_FILE), progress)

    checksums = [checksum for _, checksum in sorted(filter(None, ranks.each(write_shard)))]
    ranks.first(lambda: persist(commit, timeout))


def copy_checkpoint(source: str, target: str) -> None:
    names = sorted(storage.list_names(source), key=lambda name: name == META_FILE)
    for name in names:
        storage.copy(storage.join(source, name), storage.join(target, name))
    if not names:
        storage.copy(source, target)
