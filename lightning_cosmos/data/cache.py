"""Latents and text embeddings as safetensors files, locally or on S3.

A file's name is a hash of all that its content depends on. A changed clip, caption or setting therefore has another
name, which is how stale entries are noticed, and a file that is there is right, which is how `prepare` resumes.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.folders.samples import ClipSettings, Sample
from lightning_cosmos.errors import InputError, brief, log, printable, require
from lightning_cosmos.storage.reading import UnavailableFile

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FAILED = ".failed"  # beside a latent's name: its file could not be decoded


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


class LatentCache:
    def __init__(self, folder: str, settings: ClipSettings, tokenizer: str, text_encoder: str | None) -> None:
        """`tokenizer` and `text_encoder` are fingerprints."""
        self.folder, self.settings, self.text_encoder = storage.normalize(folder), settings, text_encoder
        self._options = {
            **{f"data.{name}": getattr(settings, name) for name in ("num_frames", "height", "width", "fps")},
            "data.clip_stride": settings.stride,
            "model.tokenizer": tokenizer,
            "model.text_encoder": text_encoder,
        }
        # One for each length, since the length decides which clips are long enough.
        self._file_list = f"{self.folder}/files/{settings.num_frames}-{float(settings.fps or 0)}.json"
        image = [tokenizer, settings.height, settings.width]
        self._variant = {"image": _key(*image), "video": _key(*image, settings.num_frames, float(settings.fps or 0))}

    def latent_name(self, entry: Entry, start: int) -> str:
        return f"latents/{self._variant[entry.kind][:12]}-{entry.digest}-{start}.safetensors"

    def text_name(self, entry: Entry) -> str:
        origin = (entry.embedding, entry.embedding_stamp) if entry.embedding else (self.text_encoder, entry.caption)
        return f"text/{_key(*origin)}.safetensors"

    def present(self) -> set[str]:
        return {
            f"{part}/{name}" for part in ("latents", "text") for name in storage.list_names(f"{self.folder}/{part}")
        }

    def write(self, name: str, tensor: Tensor) -> None:
        require(tensor.isfinite().all(), "An encoder gave NaN or infinity. Set its dtype to bfloat16 or float32.")
        data = safetensors.torch.save({"value": tensor.cpu().contiguous()}, {"format_version": str(FORMAT_VERSION)})
        storage.write_bytes(f"{self.folder}/{name}", data)

    def _read(self, name: str) -> Tensor:
        try:
            return safetensors.torch.load(storage.read_bytes(f"{self.folder}/{name}"))["value"]
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{name} is damaged ({brief(error)}); delete it and run `cosmos prepare`") from error
        except Exception as error:
            raise UnavailableFile(f"{name} cannot be read ({brief(error)}); check the cache's store") from error

    def load(self, entry: Entry, start: int) -> Sample:
        return Sample(self._read(self.latent_name(entry, start)), self._read(self.text_name(entry)))

    def write_manifest(self, entries: Iterable[Entry]) -> None:
        """The settings, and the list of files, which lets a machine train from the cache without the footage."""
        if storage.exists(f"{self.folder}/{MANIFEST}"):
            self._last_options()  # refuses a newer format
        storage.write_bytes(self._file_list, json.dumps([entry._asdict() for entry in entries]).encode())
        manifest = {"format_version": FORMAT_VERSION, "options": self._options}
        storage.write_bytes(f"{self.folder}/{MANIFEST}", json.dumps(manifest, indent=2).encode())

    def read_manifest(self) -> list[Entry]:
        self._last_options()
        try:
            return [Entry(**entry) for entry in json.loads(storage.read_bytes(self._file_list))]
        except (FileNotFoundError, ValueError) as error:
            raise self._stale("clips of this length") from error

    def _stale(self, what: str) -> InputError:
        last = self._last_options()
        changes = [f"{k} was {last.get(k)} and is {v}" for k, v in self._options.items() if last.get(k) != v]
        reason = "; ".join(changes) or "a file or a caption has changed, or the cache was not finished"
        return InputError(
            f"The cache {self.folder} is missing or stale for {what}: {reason}. Run `cosmos prepare` with the options "
            "that you train with."
        )

    def _last_options(self) -> dict[str, Any]:
        try:
            manifest = json.loads(storage.read_bytes(f"{self.folder}/{MANIFEST}"))
            version = manifest["format_version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder} is no cache. Run `cosmos prepare` into a new folder first.") from error
        require(version <= FORMAT_VERSION, f"{self.folder} has format version {version}. Upgrade lightning_cosmos.")
        return manifest["options"]

    def usable(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those that `prepare` could read. Raises if any is missing or stale."""
        present, usable = self.present(), []
        failed: list[str] = []
        stale: list[str] = []
        for entry in entries:
            names = [self.text_name(entry), *(self.latent_name(entry, start) for start in self.settings.starts(entry))]
            missing = [name for name in names if name not in present]
            if not missing:
                usable.append(entry)
            else:
                (failed if any(f"{name}{FAILED}" in present for name in missing) else stale).append(entry.path)
        if stale:
            raise self._stale(f"{len(stale)} of {len(entries)} files, such as {printable(stale[0])}")
        if failed:
            log.warning(f"skipping {len(failed)} file(s) that `cosmos prepare` could not read: {printable(failed[0])}")
        return usable
