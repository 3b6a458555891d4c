"""Listing, verifying and pruning the checkpoints of a folder."""

import json
import os
import platform
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.format import DamagedCheckpoint, verify_file
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.checkpoints.shards import CHECKSUMS_FILE, META_FILE, shard_file
from lightning_cosmos.errors import RunError, explained, log

FOLDER = "checkpoints"
UNKNOWN_RUN = "it is unknown whether there is a run to resume. Check the address, the credentials and the store."
_NAME = re.compile(r"iter_(\d{9,})(\.ckpt)?")
_LIST_SECONDS = 60.0


class Listed(NamedTuple):
    iteration: int
    path: str
    complete: bool


def fallback_for(folder: storage.Location, fallback_dir: storage.Location | None = None) -> str:
    """Each checkpoint folder has its own, so that runs can share a `fallback_dir`."""
    default = storage.cache_dir("fallback", folder)
    return storage.join(fallback_dir, default.name) if fallback_dir else str(default)


def is_sharded(path: str) -> bool:
    return storage.exists(storage.join(path, META_FILE))


def _list(folder: str) -> list[Listed]:
    found = []
    for name in storage.list_names(folder):
        path = storage.join(folder, name)
        if match := _NAME.fullmatch(name):
            found.append(Listed(int(match[1]), path, bool(match[2]) or is_sharded(path)))
        elif name.endswith(storage.PARTIAL_SUFFIX) and (match := _NAME.match(name)):
            found.append(Listed(int(match[1]), path, False))
    return found


def list_checkpoints(*folders: str) -> list[Listed]:
    """The complete ones, newest first; of two for one iteration, that of the earlier folder first."""
    found = []
    for folder in folders:
        with explained(RunError, f"Cannot list {storage.redact(folder)}", UNKNOWN_RUN):
            found += storage.within(_LIST_SECONDS, lambda folder=folder: _list(folder))  # type: ignore[misc]
    return sorted((entry for entry in found if entry.complete), key=lambda entry: -entry.iteration)


def verify(path: str, ranks: Ranks, *, download: bool = False) -> None:
    """Raise DamagedCheckpoint, on every rank, unless all of it is whole. The ranks share the reading.

    `download` is for a caller that loads it next, and is `keeping_copies`.
    """

    def expected_checksums() -> list[int]:
        if not is_sharded(path):
            verify_file(path, download=download)
            return []
        verify_file(storage.join(path, META_FILE), download=download)
        try:
            return json.loads(storage.read_bytes(storage.join(path, CHECKSUMS_FILE)))
        except (FileNotFoundError, ValueError) as error:
            raise DamagedCheckpoint(f"{path} has no readable {CHECKSUMS_FILE}") from error

    def verify_shards() -> None:
        for index in range(ranks.rank, len(checksums), ranks.size):
            shard = storage.join(path, shard_file(index))
            if not storage.exists(shard) or verify_file(shard, download=download) != checksums[index]:
                raise DamagedCheckpoint(f"{shard} is missing, or belongs to another save")

    checksums = ranks.first(expected_checksums, reading=True)
    ranks.each(verify_shards, reading=True)


def shards_downloaded_here(path: str, ranks: Ranks) -> list[int]:
    """The shards that `verify` has put on this machine. Every rank must call it."""
    if storage.is_local(path):
        return []
    count = ranks.first(lambda: len(json.loads(storage.read_bytes(storage.join(path, CHECKSUMS_FILE)))))
    machines = ranks.each(platform.node)
    return [index for index in range(count) if machines[index % ranks.size] == platform.node()]


def newest_good(folders: Sequence[str], ranks: Ranks, *, download: bool = False) -> str | None:
    damaged: list[str] = []
    for entry in ranks.first(lambda: list_checkpoints(*folders)):
        try:
            # Unreadable is not damaged: falling back would throw away good work.
            with explained(RunError, f"Cannot read {entry.path}", "Check the store and run again."):
                verify(entry.path, ranks, download=download)
            return entry.path
        except DamagedCheckpoint as error:
            damaged.append(entry.path)
            if ranks.rank == 0:
                log.warning(f"skipping a damaged checkpoint: {error}.")
    if damaged:
        raise RunError(
            f"All {len(damaged)} checkpoint(s) in {folders[0]} are damaged, and starting over would lose the run. "
            "Restore one from a backup, or use another run folder to start anew."
        )
    return None


def damaged_after(folder: str, iteration: int, ranks: Ranks) -> list[str]:
    """The checkpoints that a run starting at `iteration` has passed over. Raises if one of them is good."""
    ahead = [entry.path for entry in ranks.first(lambda: list_checkpoints(folder)) if entry.iteration > iteration]
    for path in ahead:
        with suppress(DamagedCheckpoint):
            verify(path, ranks)
            raise RunError(
                f"{path} is ahead of this run, which starts at iteration {iteration}. Resume with "
                "ckpt_path=find_checkpoint(folder), or use another folder."
            )
    return ahead


def find_checkpoint(folder: storage.Location, *, fallback_dir: storage.Location | None = None) -> str | None:
    """The newest good checkpoint of a run folder or checkpoint folder, or None if there has never been one.

    Damaged ones are passed over with a warning. If all are damaged, or the store cannot be listed, this raises.

    Example::

        trainer.fit(model, loader, ckpt_path=find_checkpoint("runs/a"))
    """
    folders = [storage.join(folder, FOLDER), storage.normalize(folder)]
    fallbacks = [fallback_for(place, fallback_dir) for place in folders]
    if storage.is_local(folder) and not os.path.exists(folders[1]) and (left := list_checkpoints(*fallbacks)):
        log.warning(f"{folder} does not exist, so {left[0].path}, which a run there left behind, is not used.")
        return None
    return newest_good([*folders, *fallbacks], Ranks(alone=True))


def prune(folder: str, newest: int, keep: int, damaged: Collection[str] = ()) -> None:
    """After iteration `newest` is safe: keep that many up to it, and remove the rest with all debris."""
    entries = sorted(_list(folder), reverse=True)
    good = [entry for entry in entries if entry.complete and entry.path not in damaged]
    older = [entry for entry in good if entry.iteration <= newest]
    for entry in [*older[keep:], *(entry for entry in entries if entry not in good)]:
        if entry.complete and not entry.path.endswith(".ckpt"):
            storage.remove(storage.join(entry.path, META_FILE))  # first, so that a kill leaves mere debris
        storage.remove(entry.path)
    storage.abort_unfinished_writes(folder, "iter_")
