"""Saves in the background, one at a time: write, verify, fall back if need be, and only then prune."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from lightning_cosmos import storage
from lightning_cosmos.checkpoints import find
from lightning_cosmos.checkpoints.io import write_checkpoint
from lightning_cosmos.checkpoints.ranks import Ranks
from lightning_cosmos.checkpoints.shards import Share, split
from lightning_cosmos.checkpoints.staging import HostBuffers
from lightning_cosmos.contracts import iteration_name
from lightning_cosmos.errors import RunError, log
from lightning_cosmos.storage import uploads


class BackgroundSaver:
    def __init__(
        self,
        folder: str,
        fallback: str,
        keep: int | None,
        timeout: float,
        ranks: Ranks,
        while_waiting: Callable[[], None],
    ) -> None:
        self.folder, self.fallback, self.keep, self.timeout = folder, fallback, keep, timeout
        self.damaged: Collection[str] = ()  # removed once a new checkpoint is safe
        self.failure: str | None = None  # why the latest save is not where it was asked to go
        self.newest: str | None = None
        self._ranks = ranks
        self._while_waiting = while_waiting
        self._buffers = HostBuffers()
        self._pending: storage.Background[None] | None = None

    def prepare(self, sizes: Iterable[int], device: torch.device) -> None:
        self.wait()
        self._pending = storage.Background(lambda: self._buffers.reserve(sizes, device), "cosmos-checkpoint")

    def save(self, checkpoint: dict[str, Any], iteration: int, prune: bool = True) -> None:
        """Returns once the state is in host memory. Every rank must call it."""
        self.wait()
        share = self._buffers.stage(split(checkpoint, self._ranks.rank))
        self._pending = storage.Background(lambda: self._store(share, iteration, prune), "cosmos-checkpoint")

    def wait(self) -> None:
        if (pending := self._pending) is not None:
            while not pending.done(0.2):
                self._while_waiting()
            self._pending = None
            pending.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._pending is None:
                self._buffers.release()

    def _store(self, share: Share, iteration: int, prune: bool) -> None:
        name = iteration_name(iteration) + ("" if share.sharded else ".ckpt")
        uploads.drain()  # a run resumed from this checkpoint will not log the earlier rows again
        failures = []
        for folder in (self.folder, self.fallback):
            path = storage.join(folder, name)
            try:
                write_checkpoint(share, path, self._ranks, self.timeout)
            except RunError as error:
                failures.append(f"{path} ({error})")
                continue
            self.newest = path
            self.damaged = [damaged for damaged in self.damaged if damaged != path]
            if prune and self._ranks.rank == 0:
                self._prune(folder, iteration)
            break
        self.failure = None
        if failures:
            kept = f"It is kept in {path}, and the same command resumes from there." if len(failures) == 1 else ""
            self.failure = f"Checkpoint {iteration} could NOT be written to {' nor to '.join(failures)}. {kept}".strip()
            if self._ranks.rank == 0:
                log.error(self.failure)

    def _prune(self, folder: str, iteration: int) -> None:
        keep = self.keep or iteration + 1
        try:
            storage.persist(lambda _: find.prune(folder, iteration, keep, self.damaged), self.timeout)
            if folder == self.folder:
                find.prune(self.fallback, iteration, 0, self.damaged)
                self.damaged = ()
        except (RunError, OSError) as error:
            log.warning(f"cannot remove old checkpoints from {folder} ({error}).")
