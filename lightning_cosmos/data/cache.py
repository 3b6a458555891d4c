"""Latents and text embeddings as safetensors files, locally or on S3.

A file's name is a hash of all that its content depends on. A changed clip, caption or setting therefore has another
name, which is how stale entries are noticed, and a file that is there is right, which is how `prepare` resumes.
"""

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_cosmos import storage
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.errors import InputError, explained, log, printable, require
from lightning_cosmos.storage.reading import UnavailableFile

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FAILED = ".failed"  # beside an entry's name: its file could not be decoded
_SECONDS_BETWEEN_LINES = 10.0

Wanted = Mapping[str, tuple[str, Callable[[], Any]]]  # entry's name: the user's file, and how to read what is encoded


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


class TensorCache:
    """Any source's entries. `options` are the settings that their names depend on, for saying why one is stale."""

    def __init__(self, folder: str, options: dict[str, Any]) -> None:
        self.folder, self.options = storage.normalize(folder), options

    def present(self) -> set[str]:
        return {f"{p}/{name}" for p in ("latents", "text") for name in storage.list_names(f"{self.folder}/{p}")}

    def write(self, name: str, tensor: Tensor) -> None:
        require(tensor.isfinite().all(), "An encoder gave NaN or infinity. Set its dtype to bfloat16 or float32.")
        data = safetensors.torch.save({"value": tensor.cpu().contiguous()}, {"format_version": str(FORMAT_VERSION)})
        storage.write_bytes(f"{self.folder}/{name}", data)

    def read(self, name: str) -> Tensor:
        with explained(UnavailableFile, f"{name} cannot be read", "check the cache's store"):
            data = storage.read_bytes(f"{self.folder}/{name}")
        with explained(InputError, f"{name} is damaged", "delete it and run `cosmos prepare`"):
            return safetensors.torch.load(data)["value"]

    def write_options(self) -> None:
        if storage.exists(f"{self.folder}/{MANIFEST}"):
            self.last_options()  # refuses a newer format
        manifest = {"format_version": FORMAT_VERSION, "options": self.options}
        storage.write_bytes(f"{self.folder}/{MANIFEST}", json.dumps(manifest, indent=2).encode())

    def stale(self, what: str) -> InputError:
        last = self.last_options()
        changes = [f"{k} was {last.get(k)} and is {v}" for k, v in self.options.items() if last.get(k) != v]
        reason = "; ".join(changes) or "a file or a caption has changed, or the cache was not finished"
        return InputError(
            f"The cache {self.folder} is missing or stale for {what}: {reason}. Run `cosmos prepare` with the options "
            "that you train with."
        )

    def last_options(self) -> dict[str, Any]:
        try:
            manifest = json.loads(storage.read_bytes(f"{self.folder}/{MANIFEST}"))
            version = manifest["format_version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder} is no cache. Run `cosmos prepare` into a new folder first.") from error
        require(version <= FORMAT_VERSION, f"{self.folder} has format version {version}. Upgrade lightning_cosmos.")
        return manifest["options"]

    def fill(
        self, what: str, wanted: Wanted, encode: Callable[[Any], Tensor], share: tuple[int, int], workers: int = 0
    ) -> None:
        """Encode the entries that are lacking. `share` is this process's number, and the number of them."""
        mine, present = [name for name in wanted if derive_seed(name) % share[1] == share[0]], self.present()
        todo = [name for name in mine if name not in present]
        log.info(f"{what}: {len(mine) - len(todo)} cached already, {len(todo)} to encode")
        readers: Any = [wanted[name][1] for name in todo]
        loader = DataLoader(readers, batch_size=None, collate_fn=_read, num_workers=min(workers, len(todo)))
        began = shown = time.monotonic()
        for done, (name, value) in enumerate(zip(todo, loader, strict=True), 1):
            if isinstance(value, UnavailableFile):  # an outage must not shrink the data set
                raise InputError(f"{printable(wanted[name][0])} {value}") from value
            if isinstance(value, InputError):
                log.warning(f"skipping {printable(wanted[name][0])}: {value}")
                storage.write_bytes(f"{self.folder}/{name}{FAILED}", str(value).encode(errors="replace"))
            else:
                self.write(name, encode(value))
            if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
                shown, left = now, timedelta(seconds=round((now - began) / done * (len(todo) - done)))
                log.info(f"{what}: {done} of {len(todo)}, {left} left")


def _read(reader: Any) -> Any:
    try:
        return reader()
    except InputError as error:
        return error
