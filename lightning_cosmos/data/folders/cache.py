"""What a folder's entries are called in a cache, and filling it with those that it lacks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_cosmos import storage
from lightning_cosmos.data.cache import FAILED, REPAIR, TensorCache, key, sealed_json, unsealed_json
from lightning_cosmos.data.folders.buckets import Bucket
from lightning_cosmos.data.folders.index import Entry
from lightning_cosmos.data.folders.samples import ClipSettings
from lightning_cosmos.data.folders.unchanged import UnchangedFiles
from lightning_cosmos.errors import InputError, explained, listed, log, printable, require


@lru_cache(maxsize=1024)
def _variant(tokenizer: str, kind: str, bucket: Bucket, fps: float | None) -> str:
    """The same with and without buckets, so that both use the same entries where they can."""
    length = {"image": (), "video": (bucket.frames, float(fps or 0))}[kind]
    return key(tokenizer, bucket.height, bucket.width, *length)[:12]


class LatentCache(TensorCache):
    def __init__(
        self,
        folder: str,
        settings: ClipSettings,
        tokenizer: str,
        text_encoder: str | None,
        worded: Callable[..., str] | None = None,
        has_text: bool = True,
    ) -> None:
        """`tokenizer` and `text_encoder` are fingerprints. `worded` is that text encoder's, if it has its own."""
        self.settings, self.text_encoder, self._worded, self._has_text = settings, text_encoder, worded, has_text
        options = {
            **{f"data.{name}": getattr(settings, name) for name in ("num_frames", "height", "width", "fps")},
            "data.clip_stride": settings.stride,
            **(settings.buckets.options if settings.buckets else {}),
            "model.tokenizer": tokenizer,
            "model.text_encoder": text_encoder,
        }
        super().__init__(folder, options)
        # One for each length, since the length decides which clips are long enough.
        lengths = f"buckets-{key(*settings.buckets.lengths['video'].items())[:12]}" if settings.buckets else None
        self._file_list = f"files/{lengths or settings.num_frames}-{float(settings.fps or 0)}.json"
        self._val_list = f"validation/{self._file_list}"
        self._tokenizer = tokenizer

    def latent_name(self, entry: Entry, start: int) -> str:
        variant = _variant(self._tokenizer, entry.kind, self.settings.bucket(entry), self.settings.fps)
        return f"latents/{variant}-{entry.digest}-{start}.safetensors"

    def text_name(self, entry: Entry) -> str:
        if entry.embedding:
            return f"text/{key(entry.embedding, entry.embedding_stamp)}.safetensors"
        return self._caption_name(self._text(entry.caption, entry))

    def _text(self, caption: str, entry: Entry, negative: bool = False) -> str:
        return self._worded(caption, self.settings.clip_format(entry), negative) if self._worded else caption

    def _caption_name(self, caption: str) -> str:
        return f"text/{key(self.text_encoder, caption)}.safetensors"

    def embeddings_of(self, captions: Iterable[str]) -> dict[str, Tensor]:
        """Of those captions that the cache has."""
        names = {caption: self._caption_name(caption) for caption in captions}
        return {caption: self.read(name) for caption, name in names.items() if self.has_file(name)}

    def load(self, entry: Entry, start: int) -> tuple[Tensor, Tensor | None]:
        return self.read(self.latent_name(entry, start)), self.read(self.text_name(entry)) if self._has_text else None

    def write_manifest(self, entries: Sequence[Entry], val_entries: Sequence[Entry] = ()) -> None:
        """The settings, and the lists of files, which let a machine train from the cache without the footage."""
        self.write_options()
        lists = (self._file_list, self.read_manifest, entries), (self._val_list, self.read_val_list, val_entries)
        for name, read, files in lists:
            with suppress(InputError):
                if read() == list(files):
                    continue
            self.write_file(name, sealed_json([entry._asdict() for entry in files]))

    def read_val_list(self) -> list[Entry]:
        """The files of the validation folder, if the last `prepare` had one."""
        return self._read_list(self._val_list, may_be_empty=True) if self.has_file(self._val_list) else []

    def read_manifest(self) -> list[Entry]:
        self.last_options()
        if not self.has_file(self._file_list):
            raise self.stale("these buckets" if self.settings.buckets else "clips of this length")
        return self._read_list(self._file_list)

    def _read_list(self, name: str, may_be_empty: bool = False) -> list[Entry]:
        data = self.read_file(name)
        with explained(InputError, f"{self.folder}/{name} is damaged", REPAIR):
            entries = [Entry(**fields) for fields in unsealed_json(data)]
            for entry in entries:  # a list without a seal may hold anything
                self.latent_name(entry, len(self.settings.starts(entry)))
            is_typed = all(isinstance(e.fps, int | float) and isinstance(e.caption, str) for e in entries)
            if not is_typed or not (entries or may_be_empty):
                raise ValueError("it is no list of clips and images")
        return entries

    def usable(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those that `prepare` could read. Raises if any is missing or stale."""
        present, usable = self.present(), []
        failed: list[str] = []
        stale: list[str] = []
        for entry in entries:
            names = [self.latent_name(entry, start) for start in self.settings.starts(entry)]
            names += [self.text_name(entry)] if self._has_text else []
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
        folders: Sequence[tuple[str, Sequence[Entry]]],
        captions: Sequence[str],
        model: Any,
        device: torch.device,
        share: tuple[int, int],
        workers: int,
    ) -> None:
        """Cache the training folder, then any validation folder, and `captions`, which are negative prompts.

        `model` has a `tokenizer` and a `text_encoder`.
        """
        bare = next((entry.path for _, entries in folders for entry in entries if entry.embedding is None), None)
        require(bare is None or model.text_encoder, f"{bare} has no text embedding. Add it, or set a text encoder.")
        self.write_manifest(*(entries for _, entries in folders))
        formats = {self.settings.clip_format(entry): entry for _, entries in folders for entry in entries}
        standing = [self._text(caption, entry, negative=True) for caption in captions for entry in formats.values()]
        standing += model.text_encoder.standing_captions() if bare else []
        texts: dict[str, Any] = {self._caption_name(c): (c, partial(str, c)) for c in standing if model.text_encoder}
        clips: dict[str, Any] = {}
        for root, entries in folders:
            files = UnchangedFiles(storage.normalize(root), self.settings)
            for entry in entries:
                path, text = storage.join(root, entry.path), storage.join(root, entry.embedding or entry.path)
                worded = entry._replace(caption=self._text(entry.caption, entry))
                texts[self.text_name(entry)] = text, partial(files.text, worded)
                for start in self.settings.starts(entry):
                    clips[self.latent_name(entry, start)] = path, partial(files.pixels, entry, start)

        def embed(text: Tensor | str) -> Tensor:
            return model.text_encoder.encode_one(text, device) if isinstance(text, str) else text

        def encode(pixels: Tensor) -> Tensor:
            return model.tokenizer.encode(pixels[None].to(device))[0]

        changed = self.fill("Captions", texts, embed, share) if self._has_text else set()
        if model.text_encoder is not None:
            model.text_encoder.unload()  # the two need not fit on the device together
        changed |= self.fill("Clips and images", clips, encode, share, workers)
        paths = printable(listed(sorted(changed)))
        require(
            not changed,
            f"{paths} changed since the folder was indexed. The rest is cached; run "
            "`cosmos prepare` again. If this repeats, the file has kept its old size and time: `touch` it.",
        )
        log.info(f"{'The' if share[1] == 1 else 'This share of the'} cache is ready: {self.folder}")
