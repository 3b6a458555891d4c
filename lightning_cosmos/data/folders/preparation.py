"""Filling a cache with whatever it lacks."""

import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_cosmos import storage
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.data.cache import FAILED, LatentCache
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.folders.samples import FileSamples
from lightning_cosmos.errors import InputError, log, printable, require
from lightning_cosmos.storage.reading import UnavailableFile

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10.0


class _Clips(Dataset):
    def __init__(self, files: FileSamples, clips: Sequence[tuple[Entry, int]]) -> None:
        self.files, self.clips = files, clips

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Tensor | InputError:
        try:
            return self.files.pixels(*self.clips[index])
        except InputError as error:
            return error


def fill_cache(
    cache: LatentCache,
    root: str,
    entries: Sequence[Entry],
    encoders: Any,
    device: torch.device,
    share: tuple[int, int] = (0, 1),
    workers: int = 0,
) -> None:
    """`encoders` has a `tokenizer` and a `text_encoder`; `share` is this process's number and the number of them."""
    bare = next((entry.path for entry in entries if entry.embedding is None), None)
    require(bare is None or encoders.text_encoder, f"{bare} has no text embedding. Add it, or set a text encoder.")
    cache.write_manifest(entries)
    present, files = cache.present(), FileSamples(storage.normalize(root), cache.settings)

    def lacking(wanted: dict[str, T], what: str) -> dict[str, T]:
        mine = {name: item for name, item in wanted.items() if derive_seed(name) % share[1] == share[0]}
        todo = {name: item for name, item in mine.items() if name not in present}
        log.info(f"{what}: {len(mine) - len(todo)} cached already, {len(todo)} to encode")
        return todo

    def give_up(name: str, entry: Entry, error: InputError) -> None:
        if isinstance(error, UnavailableFile):  # an outage must not shrink the data set
            raise InputError(f"{printable(entry.path)} {error}") from error
        log.warning(f"skipping {printable(entry.path)}: {error}")
        storage.write_bytes(f"{cache.folder}/{name}{FAILED}", str(error).encode(errors="replace"))

    texts = lacking({cache.text_name(entry): entry for entry in entries}, "Captions")
    for name in _with_progress(list(texts), "Captions"):
        try:
            text = files.text(texts[name])
        except InputError as error:
            give_up(name, texts[name], error)
            continue
        cache.write(name, encoders.text_encoder.encode_one(texts[name].caption, device) if text is None else text)
    if encoders.text_encoder is not None:
        encoders.text_encoder.unload()  # the two need not fit on the device together

    wanted = {cache.latent_name(e, start): (e, start) for e in entries for start in cache.settings.starts(e)}
    clips = lacking(wanted, "Clips and images")
    loader = DataLoader(_Clips(files, list(clips.values())), batch_size=None, num_workers=min(workers, len(clips)))
    for name, pixels in zip(_with_progress(list(clips), "Clips and images"), loader, strict=True):
        if isinstance(pixels, InputError):
            give_up(name, clips[name][0], pixels)
        else:
            cache.write(name, encoders.tokenizer.encode(pixels[None].to(device))[0])
    log.info(f"{'The' if share[1] == 1 else 'This share of the'} cache is ready: {cache.folder}")


def _with_progress(items: list[T], what: str) -> Iterator[T]:
    began = shown = time.monotonic()
    for done, item in enumerate(items):
        if done and (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
            shown, left = now, timedelta(seconds=round((now - began) / done * (len(items) - done)))
            log.info(f"{what}: {done} of {len(items)}, {left} left")
        yield item
