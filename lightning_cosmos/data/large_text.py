"""Getting cached text of many megabytes a sample, such as Cosmos 3's, to the GPU with less waiting.

torch pins batches in one thread, and Lightning copies them between the kernels of two micro-batches. Here several
threads pin the text, and its copy runs beside the micro-batch before.
"""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_convert

from lightning_cosmos.contracts import TEXT_EMBEDDINGS

LARGE_BYTES = 8 << 20  # a sample
_PINNING_THREADS = 4


class _Pinning:
    """Stands in for the text on its way through a `DataLoader`, whose pinning thread calls `pin_memory`."""

    def __init__(self, text: Tensor) -> None:
        self._text: Tensor | Future[Tensor] = text

    def pin_memory(self) -> "_Pinning":
        self._text = _threads(torch.cuda.current_device()).submit(_pinned, self._text)  # type: ignore[arg-type]
        return self

    def result(self) -> Tensor:
        return self._text.result() if isinstance(self._text, Future) else self._text


def _pinned(text: Tensor) -> Tensor:
    try:
        return text.pin_memory()
    except RuntimeError:  # no more memory can be locked; raised in the middle of a step, that would lose the run
        return text


@functools.cache
def _threads(device: int) -> ThreadPoolExecutor:
    def start() -> None:
        torch.set_num_threads(1)  # as torch's pinning thread does, or each copy would take all cores
        torch.cuda.set_device(device)

    return ThreadPoolExecutor(_PINNING_THREADS, "cosmos-pinning", start)


def _text_of(batch: Any) -> Any:
    return batch.get(TEXT_EMBEDDINGS) if isinstance(batch, dict) else None


def _is_large(text: Any) -> bool:
    return isinstance(text, Tensor) and text.ndim == 3 and text.nbytes >= LARGE_BYTES * len(text)


def pinned_apart(batch: dict[str, Any]) -> dict[str, Any]:
    """A `collate_fn` for whole batches. Pass what the loader gives through `once_pinned`."""
    batch = default_convert(batch)
    return {**batch, TEXT_EMBEDDINGS: _Pinning(text)} if _is_large(text := _text_of(batch)) else batch


def once_pinned(batch: Any) -> Any:
    text = _text_of(batch)
    return {**batch, TEXT_EMBEDDINGS: text.result()} if isinstance(text, _Pinning) else batch


def sent_ahead(batch: Any, device: torch.device) -> Any:
    """With any large text on the GPU, where only the work that is queued from now on waits for it."""
    if device.type != "cuda" or not _is_large(text := _text_of(batch)) or not text.is_pinned():
        return batch
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        text = text.to(device, non_blocking=True)
    computing.wait_stream(copying)
    text.record_stream(computing)
    return {**batch, TEXT_EMBEDDINGS: text}


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
