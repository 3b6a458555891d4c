from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find
from lightning_cosmos.checkpoints.format import VERSION_KEY, check_version, read_file
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.checkpoints.shards import META_FILE, ShardedTensor, Share, attach_shards, map_leaves
from lightning_cosmos.checkpoints.write import write_checkpoint
from lightning_cosmos.errors import InputError, RunError, log
from lightning_cosmos.storage.downloads import keeping_copies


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
        # On every rank, or the first to map the verified copy would delete it.
        with nullcontext() if storage.is_local(path) else keeping_copies():
            return self._open(path, ranks, weights_only)

    def _open(self, path: str, ranks: Ranks, weights_only: bool) -> dict[str, Any]:
        folders = [path, storage.join(path, find.FOLDER)]
        fallbacks = [self.fallbacks.get(folder) or find.fallback_for(folder) for folder in folders]
        found = find.newest_good([*folders, *fallbacks], ranks, download=True)
        if found is None:
            fs, inside = storage.filesystem(path)
            if not ranks.first(lambda: find.is_sharded(path) or (storage.exists(path) and fs.isfile(inside))):
                raise InputError(f"There is no checkpoint at {path}. Give a checkpoint, or a run folder that has one.")
            find.verify(path, ranks, download=True)
        self.loaded = found = found or path
        if not all(ranks.each(lambda: storage.exists(found))):
            raise RunError(f"Not every rank can see {found}. Copy it to a folder that all machines share.")
        sharded = find.is_sharded(found)
        checkpoint = read_file(storage.join(found, META_FILE) if sharded else found, weights_only)
        if not isinstance(checkpoint, dict) or not checkpoint.keys() & {"state_dict", VERSION_KEY}:
            raise InputError(f"{found} is not a training checkpoint. Released weights go in --model.pretrained.")
        check_version(checkpoint, found)
        if "state_dict" not in checkpoint:  # bare weights, which a spawned process hands back to its parent
            del checkpoint[VERSION_KEY]
        elif ranks.rank == 0:
            log.info(f"Loading {found}")
        return attach_shards(checkpoint, found) if sharded else checkpoint

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # Ranks share mapped pages on their way to the GPU. What stays on the host must not hang on to a file that
        # will be pruned.
        stays_below = 1 << 20 if torch.cuda.is_initialized() else float("inf")
        return map_leaves(self.open(path, Ranks(), weights_only is not False), lambda x: _in_memory(x, stays_below))


def _in_memory(value: Any, copy_below: float = 0) -> Any:
    if isinstance(value, ShardedTensor):
        return value.load()
    return value.clone() if isinstance(value, Tensor) and value.numel() < copy_below else value


def load_checkpoint(path: storage.Location) -> dict[str, Any]:
    """Read any checkpoint, or the newest good one of a run folder, as an ordinary Lightning checkpoint dict."""
    return map_leaves(VerifiedCheckpointIO().open(path, Ranks(alone=True)), _in_memory)


def open_weights(path: storage.Location) -> dict[str, Any]:
    """Like `load_checkpoint`, for those who need a small part: sharded tensors stay on disk until `load()`."""
    return VerifiedCheckpointIO().open(path, Ranks(alone=True))
