"""Turning requests into batches, in the loader's workers."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from lightning_cosmos import contracts
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.folders.samples import ClipSettings, Sample, SampleSource
from lightning_cosmos.data.stream import Draw, Request, Stream
from lightning_cosmos.errors import InputError, RunError
from lightning_cosmos.storage.reading import UnavailableFile

_MAX_REPLACEMENTS = 20
_RETRY_PAUSES = (0.5, 2.0, 8.0)  # seconds


class BatchLoader:
    def __init__(
        self, source: SampleSource, entries: Mapping[str, Sequence[Entry]], settings: ClipSettings, text_length: int
    ) -> None:
        self.source, self.entries, self.settings, self.text_length = source, entries, settings, text_length

    def _patiently(self, entry: Entry, start: int) -> Sample:
        """A store's hiccup is waited out, because replacing the sample would change the run."""
        for pause in _RETRY_PAUSES:
            try:
                return self.source.load(entry, start)
            except UnavailableFile as error:
                if isinstance(error.__cause__, FileNotFoundError | PermissionError):
                    raise
            time.sleep(pause)
        return self.source.load(entry, start)

    def _sample(self, kind: str, draw: Draw, replaced: list[tuple[str, str]]) -> tuple[Entry, Sample]:
        """A file that fails gives way to others in an order that depends on the draw alone."""
        entries = self.entries[kind]
        others = (derive_seed(draw.seed, "instead") + offset for offset in range(_MAX_REPLACEMENTS))
        for number in dict.fromkeys(number % len(entries) for number in (draw.number, *others)):
            entry = entries[number]
            starts = self.settings.starts(entry)
            try:
                return entry, self._patiently(entry, starts[derive_seed(draw.seed, "start") % len(starts)])
            except InputError as error:
                replaced.append((entry.path, str(error)))
        path, reason = replaced[-1]
        raise RunError(f"No {kind} could be read in place of a failed one; the last was {path}: {reason}")

    def load(self, request: Request) -> dict[str, Any]:
        replaced: list[tuple[str, str]] = []
        entries, samples = zip(*(self._sample(request.kind, draw, replaced) for draw in request.draws), strict=True)
        clips = torch.stack([sample.clip_CTHW for sample in samples])
        batch: dict[str, Any] = {
            **({contracts.IMAGES: clips.squeeze(2)} if request.kind == "image" else {contracts.VIDEO: clips}),
            contracts.CAPTION: [entry.caption for entry in entries],
            contracts.FPS: torch.tensor([self.settings.fps or entry.fps for entry in entries]),
            contracts.SAMPLE_SEED: [draw.seed for draw in request.draws],  # a list, so that it stays on the host
            contracts.SAMPLE_PATH: [entry.path for entry in entries],
        }
        if (first := samples[0].text) is not None:
            text = batch[contracts.TEXT_EMBEDDINGS] = first.new_zeros(len(samples), self.text_length, first.shape[1])
            for row, entry, sample in zip(text, entries, samples, strict=True):
                if sample.text.shape[1] != first.shape[1]:
                    raise RunError(f"The embeddings of {entry.path} and {entries[0].path} differ in width. Redo them.")
                row[: len(sample.text)] = sample.text[: self.text_length]
        if replaced:
            batch[contracts.REPLACED] = replaced
        if request.is_filler:
            batch[contracts.IS_FILLER] = True
        return batch


class TrainingBatches(IterableDataset):
    """A rank's endless batches. Workers take turns, so their number does not change the order."""

    def __init__(self, loader: BatchLoader, stream: Stream, rank: int) -> None:
        self.loader, self.stream, self.rank = loader, stream, rank

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        for number in itertools.count(worker.id, worker.num_workers) if worker else itertools.count():
            yield self.loader.load(self.stream.request(number, self.rank))


class FixedBatches(Dataset):
    def __init__(self, loader: BatchLoader, requests: Sequence[Request]) -> None:
        self.loader, self.requests = loader, requests

    def __len__(self) -> int:
        return len(self.requests)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.loader.load(self.requests[index])
