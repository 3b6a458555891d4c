"""Turning requests into batches, in the loader's workers."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from lightning_cosmos import contracts
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.source import SampleSource
from lightning_cosmos.data.stream import Draw, Request, Stream
from lightning_cosmos.errors import InputError, RunError, explained, listed
from lightning_cosmos.storage.reading import UnavailableFile

_MAX_REPLACEMENTS = 20
_MAX_SPARES = 3
_RETRY_PAUSES = (0.5, 2.0, 8.0)  # seconds


class _BucketFailed(RunError):
    pass


class BatchLoader:
    def __init__(
        self, source: SampleSource, buckets: Mapping[str, Sequence[Any]], spares: Mapping[str, int] | None = None
    ) -> None:
        """`spares` are the buckets, with their batch sizes, that stand in for one of which nothing can be read."""
        self.source, self.buckets, self.spares = source, buckets, spares or {}

    def _patiently(self, index: Any, seed: int) -> dict[str, Any]:
        """A store's hiccup is waited out, because replacing the sample would change the run."""
        for pause in _RETRY_PAUSES:
            try:
                return self.source.load(index, seed)
            except UnavailableFile as error:
                if isinstance(error.__cause__, FileNotFoundError | PermissionError):
                    raise
            time.sleep(pause)
        return self.source.load(index, seed)

    def _sample(self, bucket: str, draw: Draw, replaced: list[tuple[str, str]]) -> tuple[str, dict[str, Any]]:
        """A sample that fails gives way to others in an order that depends on the draw alone."""
        members = self.buckets[bucket]
        others = (derive_seed(draw.seed, "instead") + offset for offset in range(_MAX_REPLACEMENTS))
        tried = set()
        for number in itertools.chain([draw.number], others):
            if (index := members[number % len(members)]) in tried:
                continue
            tried.add(index)
            try:
                return self.source.name(index), self._patiently(index, draw.seed)
            except InputError as error:
                self.source.require_present()
                replaced.append((self.source.origin(index), str(error)))
        last = ": ".join(replaced[-1]).rstrip(".")
        raise _BucketFailed(
            f"No sample could be read in place of a failed one; the last was {last}. Check the disk or store."
        )

    def load(self, request: Request) -> dict[str, Any]:
        replaced: list[tuple[str, str]] = []
        spares = (bucket for bucket in self.spares if bucket != request.bucket and self.buckets.get(bucket))
        attempt = request
        for spare in itertools.islice(spares, _MAX_SPARES):
            with suppress(_BucketFailed):
                return self._batch(attempt, replaced)
            attempt = request._replace(bucket=spare, draws=request.draws[: self.spares[spare]])
        return self._batch(attempt, replaced)

    def _batch(self, request: Request, replaced: list[tuple[str, str]]) -> dict[str, Any]:
        names, rows = zip(*(self._sample(request.bucket, draw, replaced) for draw in request.draws), strict=True)
        batch: dict[str, Any] = {contracts.SAMPLE_PATH: list(names)}
        batch[contracts.SAMPLE_SEED] = [draw.seed for draw in request.draws]  # a list, so that it stays on the host
        for key in dict.fromkeys(itertools.chain(*rows)):
            with explained(RunError, f"{listed(names)} differ in {key}", "Make them alike."):
                batch[key] = self.source.collate(key, [row[key] for row in rows])
        marks = {contracts.REPLACED: replaced, contracts.IS_FILLER: request.is_filler}
        return batch | {key: value for key, value in marks.items() if value}


class TrainingBatches(IterableDataset):
    """A rank's endless batches. Workers take turns, so their number does not change the order."""

    def __init__(self, loader: BatchLoader, stream: Stream, rank: int) -> None:
        self.loader, self.stream, self.rank = loader, stream, rank

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        for number in itertools.count(worker.id, worker.num_workers) if worker else itertools.count():
            yield self.loader.load(self.stream.request(number, self.rank))
