"""Writing a checkpoint from all ranks, with retries, and opening one."""

import json
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find, shards
from lightning_cosmos.checkpoints.format import FORMAT_VERSION, VERSION_KEY, check_version, read_file, write_file
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.checkpoints.shards import CHECKSUMS_FILE, META_FILE, Share, map_leaves, shard_file
from lightning_cosmos.errors import InputError, RunError, log
from lightning_cosmos.storage.background import Progress, persist
from lightning_cosmos.storage.downloads import keeping_copies

DEFAULT_TIMEOUT = 120.0


class VerifiedCheckpointIO(CheckpointIO):
    """Writes checkpoints atomically with a checksum, never hides a failed write, and verifies what it reads.

    It loads a `.ckpt` file, a sharded checkpoint, or the newest good checkpoint of a run folder. `Checkpointer`
    installs it; on its own it goes in `Trainer(plugins=...)`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fallbacks: dict[str, str] = {}  # folder -> where its checkpoints go when it cannot be written
        self.loaded: str | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            write_checkpoint(Share(checkpoint), storage.normalize(path), Ranks(alone=True))
        except RunError as error:
            raise RunError(f"Cannot write the checkpoint {path} ({error}). Check the store and its space.") from error

    def remove_checkpoint(self, path: Any) -> None:
        storage.remove(path)

    def open(self, path: storage.Location, ranks: Ranks, weights_only: bool = True) -> dict[str, Any]:
        """Verify a checkpoint and map it from disk. Sharded tensors come as `ShardedTensor`."""
        path = storage.normalize(path)
        folders = [path, storage.join(path, find.FOLDER)]
        fallbacks = [self.fallbacks.get(folder) or find.fallback_for(folder) for folder in folders]
        # On every rank, or the first to map the verified copy would delete it.
        with _keeping_copies_of(path):
            found = find.newest_good([*folders, *fallbacks], ranks, download=True)
            if found is None:
                fs, inside = storage.filesystem(path)
                if not ranks.first(lambda: find.is_sharded(path) or (storage.exists(path) and fs.isfile(inside))):
                    raise InputError(f"There is no checkpoint at {path}. Give one, or a run folder that has one.")
                find.verify(path, ranks, download=True)
            self.loaded = found = found or path
            if not all(ranks.each(lambda: storage.exists(found))):
                raise RunError(f"Not every rank can see {found}. Copy it to a folder that all machines share.")
            sharded = find.is_sharded(found)
            checkpoint = read_file(storage.join(found, META_FILE) if sharded else found, weights_only)
            if sharded:  # mapped while their copies last, or they would be downloaded again
                checkpoint = shards.attach_shards(checkpoint, found, find.shards_downloaded_here(found, ranks))
        if not isinstance(checkpoint, dict) or not checkpoint.keys() & {"state_dict", VERSION_KEY}:
            raise InputError(f"{found} is not a training checkpoint. Released weights go in --model.pretrained.")
        check_version(checkpoint, found)
        if "state_dict" not in checkpoint:  # bare weights, which a spawned process hands back to its parent
            del checkpoint[VERSION_KEY]
        elif ranks.rank == 0:
            log.info(f"Loading {found}")
        return checkpoint

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # Ranks share mapped pages on their way to the GPU. What stays on the host must not hang on to a file that
        # will be pruned.
        stays_below = 1 << 20 if torch.cuda.is_initialized() else float("inf")
        with _keeping_copies_of(path):  # the ranks of a machine also share the shards that other machines verified
            checkpoint = self.open(path, Ranks(), weights_only is not False)
            return map_leaves(checkpoint, lambda value: _in_memory(value, stays_below))


def _keeping_copies_of(path: storage.Location) -> AbstractContextManager[object]:
    return nullcontext() if storage.is_local(path) else keeping_copies()


def write_checkpoint(share: Share, path: str, ranks: Ranks, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Every rank must call it, and all raise RunError if any fails."""
    meta = {**(share.meta or {}), VERSION_KEY: FORMAT_VERSION}
    size = share.tensor_bytes()
    if not share.sharded:
        ranks.first(lambda: persist(lambda progress: write_file(meta, path, progress, size), timeout))
        return

    def write_shard() -> tuple[int, int] | None:
        if share.index is None:
            return None
        file = storage.join(path, shard_file(share.index))
        return share.index, persist(lambda progress: write_file(share.pieces, file, progress, size), timeout)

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


def _in_memory(value: Any, copy_below: float = 0) -> Any:
    if isinstance(value, shards.ShardedTensor):
        return value.load()
    return value.clone() if isinstance(value, Tensor) and value.numel() < copy_below else value


def load_checkpoint(path: storage.Location) -> dict[str, Any]:
    """Read any checkpoint, or the newest good one of a run folder, as an ordinary Lightning checkpoint dict."""
    return map_leaves(VerifiedCheckpointIO().open(path, Ranks(alone=True)), _in_memory)


def open_weights(path: storage.Location) -> dict[str, Any]:
    """Like `load_checkpoint`, for those who need a small part: sharded tensors stay on disk until `load()`."""
    return VerifiedCheckpointIO().open(path, Ranks(alone=True))
