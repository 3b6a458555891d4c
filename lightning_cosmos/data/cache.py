"""Latents and text embeddings as safetensors files, locally or on S3.

A file's name is a hash of all that its content depends on. A changed clip, caption or setting therefore has another
name, which is how stale entries are noticed, and a file whose checksum holds is right, which is how `prepare` resumes.
"""

import hashlib
import json
import re
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_cosmos import storage
from lightning_cosmos.contracts import derive_seed
from lightning_cosmos.errors import InputError, RunError, explained, log, printable, require
from lightning_cosmos.storage import tensor_files
from lightning_cosmos.storage.reading import UnavailableFile

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
FAILED = ".failed"  # beside an entry's name: its file could not be decoded
REPAIR = "Run `cosmos prepare` again with the options that you train with: it rewrites only what is damaged."
_SECONDS_BETWEEN_LINES = 10.0
_STALE_FILES = "a file or a caption has changed, this release reads a file differently, or the cache was not finished"
_CHECKING_THREADS = _WRITING_THREADS = 4
_PARTS = ("latents", "text", "frames")
_ENTRY_NAME = re.compile(r"(text/[0-9a-f]{24}|latents/[0-9a-f]{12}-\w+-\d+)\.safetensors|frames/[0-9a-f]{24}\.rgb")
_BITS_AS_BLANKS = bytes.maketrans(b"01", b" \t")

Wanted = Mapping[str, tuple[str, Callable[[], Any]]]  # entry's name: the user's file, and how to read what is encoded


class ChangedFile(InputError):
    """A reader's file is no longer the one that its entry is named after."""


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def sealed_json(value: Any) -> bytes:
    """JSON with its CRC-32 as a last line of spaces and tabs, which other JSON readers pass over."""
    text = json.dumps(value).encode()
    return text + b"\n" + _seal(text)


def unsealed_json(data: bytes) -> Any:
    """JSON without a seal passes: it is older, or another program wrote it."""
    if (sealed := re.fullmatch(rb"(?s)(.*)\n([ \t]{32})", data)) and sealed[2] != _seal(sealed[1]):
        raise ValueError("it has changed since it was written")
    return json.loads(data)


def _seal(text: bytes) -> bytes:
    return f"{zlib.crc32(text):032b}".encode().translate(_BITS_AS_BLANKS)


class TensorCache:
    """Any source's entries. `options` are the settings that their names depend on, for saying why one is stale."""

    def __init__(self, folder: str, options: dict[str, Any]) -> None:
        self.folder, self.options = storage.normalize(folder), options

    def present(self) -> set[str]:
        with explained(InputError, f"The cache {self.folder} cannot be listed", "Check its store and your access."):
            return {f"{p}/{name}" for p in _PARTS for name in storage.list_names(f"{self.folder}/{p}")}

    def write_file(self, name: str, data: bytes) -> None:
        remedy = "Check its disk's free space and your access, then run `cosmos prepare` again: finished work is kept."
        with explained(RunError, f"Cannot write {self.folder}/{name}", remedy):
            storage.write_bytes(f"{self.folder}/{name}", data)

    def read_file(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        with explained(UnavailableFile, f"{self.folder}/{name} cannot be read", "check the cache's store"):
            return storage.read_bytes(f"{self.folder}/{name}", start, end)

    def has_file(self, name: str) -> bool:
        with explained(InputError, f"{self.folder}/{name} cannot be read", "check the cache's store"):
            return storage.exists(f"{self.folder}/{name}")

    def write(self, name: str, tensor: Tensor) -> None:
        require(tensor.isfinite().all(), "An encoder gave NaN or infinity. Set its dtype to bfloat16 or float32.")
        metadata = {"format_version": str(FORMAT_VERSION)}
        self.write_file(name, tensor_files.to_bytes({"value": tensor.cpu().contiguous()}, metadata))

    def read(self, name: str) -> Tensor:
        if storage.is_local(self.folder):  # twice as fast, but its errors do not tell an outage from damage
            with suppress(Exception):
                return _value(*tensor_files.read_tensors(Path(self.folder, name), mapped=False))
        data = self.read_file(name)
        with explained(InputError, f"{self.folder}/{name} is damaged", REPAIR):
            return _value(*tensor_files.from_bytes(data))

    def write_options(self) -> None:
        if self.has_file(MANIFEST) and self._stored_options() is None:
            self._require_entries()  # or the manifest is another program's
            log.warning(f"{self.folder}/{MANIFEST} is damaged, and is written again.")
        manifest = {"format_version": FORMAT_VERSION, "options": self.options}
        self.write_file(MANIFEST, json.dumps(manifest, indent=2).encode())

    def stale(self, what: str) -> InputError:
        last = self.last_options()
        options = dict.fromkeys(last) | self.options
        changes = [f"{k} was {last.get(k)} and is {v}" for k, v in options.items() if last.get(k) != v]
        reason = "; ".join(changes) or _STALE_FILES
        return InputError(
            f"The cache {self.folder} is missing or stale for {what}: {reason}. Run `cosmos prepare` with the options "
            "that you train with."
        )

    def last_options(self) -> dict[str, Any]:
        options = self._stored_options() if self.has_file(MANIFEST) else None
        if options is None:
            self._require_entries()
            raise InputError(f"{self.folder}/{MANIFEST} is missing or damaged. {REPAIR}")
        return options

    def _require_entries(self) -> None:
        has_entries = any(map(_ENTRY_NAME.fullmatch, self.present()))
        require(has_entries, f"{self.folder} is no cache. Run `cosmos prepare` into a new folder first.")

    def _stored_options(self) -> dict[str, Any] | None:
        """None if the manifest is damaged. Refuses a newer format."""
        data = self.read_file(MANIFEST)
        try:
            manifest = json.loads(data)
            version = manifest["format_version"]
            is_newer, options = version > FORMAT_VERSION, manifest.get("options")
        except (ValueError, KeyError, TypeError):
            return None
        remedy = "Upgrade lightning_cosmos. If no newer release wrote it, delete this file and run `cosmos prepare`."
        require(not is_newer, f"{self.folder}/{MANIFEST} has format version {version}. {remedy}")
        return options if isinstance(options, dict) else None

    def _is_sound(self, name: str) -> bool:
        try:
            self.read(name)
        except UnavailableFile:
            raise
        except InputError:
            log.warning(f"{self.folder}/{name} is damaged, and is encoded again.")
            return False
        return True

    def _sound_entries(self, what: str, names: list[str]) -> set[str]:
        present, sound, shown = self.present(), set(), time.monotonic()
        stored = [name for name in names if name in present]
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            for done, (name, is_sound) in enumerate(zip(stored, pool.map(self._is_sound, stored), strict=True), 1):
                if is_sound:
                    sound.add(name)
                if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
                    shown = now
                    log.info(f"{what}: checked {done} of {len(stored)} cached entries")
        return sound

    @contextmanager
    def _writing_behind(self) -> Iterator[Callable[[str, Tensor], None]]:
        """The encoder goes on while a few of its results are fetched from the GPU and stored."""
        pending: deque[Future] = deque()

        def write(name: str, tensor: Tensor) -> None:
            while pending and (pending[0].done() or len(pending) >= _WRITING_THREADS):
                pending.popleft().result()
            # An encoder may use its output's memory again.
            pending.append(pool.submit(self.write, name, tensor.clone()))

        with ThreadPoolExecutor(_WRITING_THREADS) as pool:
            yield write
            for future in pending:
                future.result()

    def fill(
        self, what: str, wanted: Wanted, encode: Callable[[Any], Tensor], share: tuple[int, int], workers: int = 0
    ) -> set[str]:
        """Encode the entries that are lacking or damaged, and return the files left out because they have changed.

        `share` is this process's number, and the number of them.
        """
        mine = [name for name in wanted if derive_seed(name) % share[1] == share[0]]
        sound, changed = self._sound_entries(what, mine), set()
        todo = [name for name in mine if name not in sound]
        log.info(f"{what}: {len(mine) - len(todo)} cached already, {len(todo)} to encode")
        readers: Any = [wanted[name][1] for name in todo]
        loader = DataLoader(readers, batch_size=None, collate_fn=_read, num_workers=min(workers, len(todo)))
        began = shown = time.monotonic()
        with self._writing_behind() as write:
            for done, (name, value) in enumerate(zip(todo, loader, strict=True), 1):
                if isinstance(value, UnavailableFile):  # an outage must not shrink the data set
                    raise InputError(f"{printable(wanted[name][0])} {value}") from value
                if isinstance(value, ChangedFile):
                    changed.add(wanted[name][0])
                elif isinstance(value, InputError):
                    log.warning(f"skipping {printable(wanted[name][0])}: {value}")
                    self.write_file(f"{name}{FAILED}", str(value).encode(errors="replace"))
                else:
                    write(name, encode(value))
                if (now := time.monotonic()) - shown >= _SECONDS_BETWEEN_LINES:
                    shown, left = now, timedelta(seconds=round((now - began) / done * (len(todo) - done)))
                    log.info(f"{what}: {done} of {len(todo)}, {left} left")
        return changed


def _value(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> Tensor:
    if tensor_files.CHECKSUM_KEY not in metadata and not tensors["value"].isfinite().all():
        raise ValueError("it holds NaN or infinity")
    return tensors["value"]


def _read(reader: Any) -> Any:
    try:
        return reader()
    except InputError as error:
        return error
