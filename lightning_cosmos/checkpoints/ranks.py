"""Agreement between ranks."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_cosmos.errors import CosmosError, RunError, brief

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

    def each(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. If one rank fails they all raise, so that none is left waiting."""
        if self.size == 1:
            return [function()]
        outcome: tuple[Any, Exception | None]
        try:
            outcome = (function(), None)
        except Exception as error:  # other libraries' exceptions may not survive pickling
            outcome = (None, error if isinstance(error, CosmosError) else RunError(f"rank {self.rank}: {brief(error)}"))
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome, self.group)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def first(self, function: Callable[[], T]) -> T:
        """Rank 0's result."""
        return self.each(lambda: function() if self.rank == 0 else None)[0]  # type: ignore[return-value]
