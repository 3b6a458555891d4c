import itertools
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_cosmos.data.large_text import once_pinned
from lightning_cosmos.data.workers import notice_deaths_when_reading
from lightning_cosmos.errors import RunError


class LookAheadLoader(DataLoader):
    """Reads a step ahead of training, so that a failure is known while all ranks can still stop between steps."""

    depth = 1  # in batches
    inspect: Callable[[Any], None] | None = None  # sees each batch as it is read, and may raise
    failure: Exception | None = None  # raised once the batches before it are used up

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.failure = None
        batches = self._until_failure(super().__iter__())
        if self.num_workers:
            notice_deaths_when_reading()
        return self._delayed(deque(itertools.islice(batches, self.depth)), batches)

    def _until_failure(self, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            for batch in batches:
                if self.inspect:
                    self.inspect(batch)
                yield batch
        except Exception as error:
            self.failure = error
            if _is_a_workers_death(error):
                self.failure = RunError(
                    f"A loader worker has died ({error}). Most often the machine or /dev/shm is out of memory: lower "
                    "--data.num_workers or --data.frame_cache_mb."
                )

    def _delayed(self, ready: deque[Any], batches: Iterator[Any]) -> Iterator[Any]:
        while ready:
            ready.extend(itertools.islice(batches, 1))
            yield once_pinned(ready.popleft())
        raise_if(self.failure)


def _is_a_workers_death(error: Exception) -> bool:
    """torch has no type for it. A batch that the worker had queued fails in any way, as its tensors are fetched."""
    if type(error) is RuntimeError:
        return "exited unexpectedly" in str(error)
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, OSError | EOFError) and "detach" in callers


def raise_if(failure: Exception | None) -> None:
    if failure is not None:
        raise failure
