"""What a folder's entries are called in a cache, and filling it with those that it lacks."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.data.cache import FAILED, REPAIR, TensorCache, key, sealed_json, unsealed_json
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.folders.samples import ClipSettings
from lightning_cosmos.data.folders.unchanged import UnchangedFiles
from lightning_cosmos.errors import InputError, explained, listed, log, printable, require


class LatentCache(TensorCache):
    def __init__(self, folder: str, settings: ClipSettings, tokenizer: str, text_encoder: str | None) -> None:
        """`tokenizer` and `text_encoder` are fingerprints."""
        self.settings, self.text_encoder = settings, text_encoder
        options = {
            **{f"data.{name}": getattr(settings, name) for name in ("num_frames", "height", "width", "fps")},
            "data.clip_stride": settings.stride,
            "model.tokenizer": tokenizer,
            "model.text_encoder": text_encoder,
        }
        super().__init__(folder, options)
        # One for each length, since the length decides which clips are long enough.
        self._file_list = f"files/{settings.num_frames}-{float(settings.fps or 0)}.json"
        image = [tokenizer, settings.height, settings.width]
        self._variant = {"image": key(*image), "video": key(*image, settings.num_frames, float(settings.fps or 0))}

    def latent_name(self, entry: Entry, start: int) -> str:
        return f"latents/{self._variant[entry.kind][:12]}-{entry.digest}-{start}.safetensors"

    def text_name(self, entry: Entry) -> str:
        origin = (entry.embedding, entry.embedding_stamp) if entry.embedding else (self.text_encoder, entry.caption)
        return f"text/{key(*origin)}.safetensors"

    def load(self, entry: Entry, start: int) -> tuple[Tensor, Tensor]:
        return self.read(self.latent_name(entry, start)), self.read(self.text_name(entry))

    def write_manifest(self, entries: Sequence[Entry]) -> None:
        """The settings, and the list of files, which lets a machine train from the cache without the footage."""
        self.write_options()
        with suppress(InputError):
            if self.read_manifest() == list(entries):
                return
        self.write_file(self._file_list, sealed_json([entry._asdict() for entry in entries]))

    def read_manifest(self) -> list[Entry]:
        self.last_options()
        if not self.has_file(self._file_list):
            raise self.stale("clips of this length")
        data = self.read_file(self._file_list)
        with explained(InputError, f"{self.folder}/{self._file_list} is damaged", REPAIR):
            entries = [Entry(**fields) for fields in unsealed_json(data)]
            for entry in entries:  # a list without a seal may hold anything
                self.latent_name(entry, len(self.settings.starts(entry)))
            if not entries or not all(isinstance(e.fps, int | float) and isinstance(e.caption, str) for e in entries):
                raise ValueError("it is no list of clips and images")
        return entries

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
            raise self.stale(f"{len(stale)} of {len(entries)} files, such as {printable(stale[0])}")
        if failed:
            log.warning(f"skipping {len(failed)} file(s) that `cosmos prepare` could not read: {printable(failed[0])}")
        return usable

    def prepare(
        self,
        root: str,
        entries: Sequence[Entry],
        model: Any,
        device: torch.device,
        share: tuple[int, int],
        workers: int,
    ) -> None:
        """`model` has a `tokenizer` and a `text_encoder`."""
        bare = next((entry.path for entry in entries if entry.embedding is None), None)
        require(bare is None or model.text_encoder, f"{bare} has no text embedding. Add it, or set a text encoder.")
        self.write_manifest(entries)
        files = UnchangedFiles(storage.normalize(root), self.settings)

        def embed(text: Tensor | str) -> Tensor:
            return model.text_encoder.encode_one(text, device) if isinstance(text, str) else text

        def encode(pixels: Tensor) -> Tensor:
            return model.tokenizer.encode(pixels[None].to(device))[0]

        texts = {
            self.text_name(entry): (entry.embedding or entry.path, partial(files.text, entry)) for entry in entries
        }
        changed = self.fill("Captions", texts, embed, share)
        if model.text_encoder is not None:
            model.text_encoder.unload()  # the two need not fit on the device together
        starts = [(entry, start) for entry in entries for start in self.settings.starts(entry)]
        clips = {self.latent_name(*clip): (clip[0].path, partial(files.pixels, *clip)) for clip in starts}
        changed |= self.fill("Clips and images", clips, encode, share, workers)
        paths = printable(listed([storage.join(root, path) for path in sorted(changed)]))
        require(
            not changed,
            f"{paths} changed since the folder was indexed. The rest is cached; run "
            "`cosmos prepare` again. If this repeats, the file has kept its old size and time: `touch` it.",
        )
        log.info(f"{'The' if share[1] == 1 else 'This share of the'} cache is ready: {self.folder}")
