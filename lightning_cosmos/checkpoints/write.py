"""Writing a checkpoint from all ranks, with retries inside a time limit."""

import json

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import FORMAT_VERSION, VERSION_KEY, write_file
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.checkpoints.shards import CHECKSUMS_FILE, META_FILE, Share, shard_file
from lightning_cosmos.storage.background import Progress, persist

DEFAULT_TIMEOUT = 120.0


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
