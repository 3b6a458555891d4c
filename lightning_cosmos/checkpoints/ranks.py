"""Agreement between ranks."""

import os
import socket
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_cosmos.errors import CosmosError, RunError, brief, explained
from lightning_cosmos.storage import activity

T = TypeVar("T")


class Ranks:
    """All processes of a job or of a `group`, or with `alone` just this one.

    A background thread needs a group of its own, or its collectives would interleave with those of training.
    """

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        self.group = group
        together = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if together else 0
        self.size = dist.get_world_size(group) if together else 1

    @classmethod
    def of(cls, trainer: Trainer, group: Any = None) -> "Ranks":
        """A one-device trainer stands alone even inside someone else's process group."""
        return cls(group, alone=trainer.world_size == 1)

    def each(self, function: Callable[[], T], *, reading: bool = False) -> list[T]:
        """Every rank's result. If one rank fails they all raise, so that none is left waiting.

        `reading` is for large files: a rank that waits for the others to finish them has not hung.
        """
        if self.size == 1:
            return [function()]
        outcome: tuple[Any, Exception | None]
        try:
            outcome = (function(), None)
        except Exception as error:  # other libraries' exceptions may not survive pickling
            outcome = (None, error if isinstance(error, CosmosError) else RunError(f"rank {self.rank}: {brief(error)}"))
        outcomes: list[Any] = [None] * self.size
        with activity.waiting_for_others() if reading else nullcontext():
            dist.all_gather_object(outcomes, outcome, self.group)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, function: Callable[[], T], *, reading: bool = False) -> T:
        """Rank 0's result."""
        return self.each(lambda: function() if self.rank == 0 else None, reading=reading)[0]  # type: ignore[return-value]


def host_group(trainer: Trainer) -> Any:
    """A group that talks between hosts, so that using it never waits for a GPU."""
    if trainer.world_size == 1:
        return None
    choose_gloo_interface()
    problem = f"Rank {trainer.global_rank} on {socket.gethostname()} cannot reach the others over gloo, for checkpoints"
    remedy = "Set GLOO_SOCKET_IFNAME on every machine to the network interface that joins them, such as eth0."
    with explained(RunError, problem, remedy, RuntimeError):
        return dist.new_group(backend="gloo", timeout=timedelta(hours=6))


def choose_gloo_interface() -> None:
    """Unlike NCCL, gloo listens where the host name points, and on many machines that is the loopback interface."""
    nccl = os.environ.get("NCCL_SOCKET_IFNAME", "").removeprefix("=").partition(",")[0]
    if nccl and nccl in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", nccl)
