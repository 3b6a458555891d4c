"""One checkpoint file: what `torch.save` writes, with a checksum of all of it in the zip comment.

Any reader of `.ckpt` files opens it, and being one file it appears atomically together with its checksum.
"""

import os
import pickle
import re
import zipfile
import zlib
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

import torch

from lightning_cosmos import storage
from lightning_cosmos.checkpoints.checksum import crc_of_blocks, crc_of_file
from lightning_cosmos.errors import InputError, RunError, brief
from lightning_cosmos.storage import activity
from lightning_cosmos.storage.background import Progress
from lightning_cosmos.storage.downloads import local_copy

FORMAT_VERSION = 1
VERSION_KEY = "cosmos_format_version"
EMA_KEY = "ema_state_dict"

_SEAL = re.compile(rb"lightning_cosmos crc32=([0-9a-f]{8})")
_SEAL_BYTES = 31
_BLOCK = 4 << 20
_SYNC_BYTES = 512 << 20  # one sync of a whole file could outlast the time limit with no sign of progress


class DamagedCheckpoint(RunError):
    """The bytes are there to be read, and they are wrong."""


class _SealingWriter:
    """Holds back the last two bytes, which are the length of the zip's comment."""

    def __init__(self, file: IO[bytes], progress: Progress, sync: bool) -> None:
        self._file, self._progress, self._sync = file, progress, sync
        self._held = b""
        self._unsynced = 0
        self.crc = 0
        self.error: BaseException | None = None

    def _pass_on(self, data: Any) -> None:
        self.crc = zlib.crc32(data, self.crc)
        self._file.write(data)
        self._unsynced += len(data)
        if self._sync and self._unsynced >= _SYNC_BYTES:
            os.fsync(self._file.fileno())
            self._unsynced = 0
        self._progress()

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        # torch turns an exception raised here into an unrelated one, or aborts, so it is kept for `seal`.
        if self.error is None:
            try:
                if len(view) < 2:
                    view = memoryview(self._held + bytes(view))
                else:
                    self._pass_on(self._held)
                body, self._held = view[:-2], bytes(view[-2:])
                for start in range(0, len(body), _BLOCK):
                    self._pass_on(body[start : start + _BLOCK])
            except Exception as error:
                self.error = error
        return memoryview(data).nbytes

    def flush(self) -> None:
        pass

    def seal(self) -> None:
        if self.error is not None:
            raise self.error
        self._pass_on(_SEAL_BYTES.to_bytes(2, "little"))
        self._file.write(_seal(self.crc))


def _seal(crc: int) -> bytes:
    return b"lightning_cosmos crc32=%08x" % crc


def _matches(whole_file_crc: int, sealed: int) -> bool:
    """Carrying the checksum on over the seal lets a file be checked as it streams by, before its end is known."""
    return whole_file_crc == zlib.crc32(_seal(sealed), sealed)


def _sealed_crc(file: IO[bytes]) -> int | None:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _SEAL_BYTES))
    seal = _SEAL.fullmatch(file.read())
    return int(seal[1], 16) if seal else None


def write_file(content: Any, location: str, progress: Progress = lambda: None, expected_bytes: int = 0) -> int:
    """Write atomically, read back, and return the checksum."""

    def check(written: str) -> None:
        if not _matches(crc_of_file(written, progress), writer.crc):
            raise DamagedCheckpoint(f"{location} does not read back as it was written")
        progress()

    with storage.open_atomic(location, check, expected_bytes=expected_bytes, progress=progress) as file:
        writer = _SealingWriter(file, progress, sync=storage.is_local(location))
        torch.save(content, writer)  # type: ignore[arg-type]
        writer.seal()
    return writer.crc


def verify_file(location: str, *, download: bool = False) -> int | None:
    """Raise DamagedCheckpoint unless the file is whole. Returns its checksum, or None if others wrote it.

    With `download`, `read_file` finds a remote file on this machine, if the caller is `keeping_copies`.
    """
    if download and not storage.is_local(location):
        with _on_disk(location) as path, open(path, "rb") as copy:
            return _sealed_crc(copy)
    with storage.open_read(location) as file:
        return _verify(file, location)


def _verify(file: IO[bytes], location: str, whole_file_crc: int | None = None) -> int | None:
    if (sealed := _sealed_crc(file)) is None:
        _verify_zip(file, location)
        return None
    if whole_file_crc is None:
        whole_file_crc = crc_of_file(location, activity.note)
    if not _matches(whole_file_crc, sealed):
        raise DamagedCheckpoint(f"{location} does not match its checksum")
    return sealed


def _download(url: str, path: str) -> None:
    with open(path, "w+b") as copy:
        _verify(copy, url, crc_of_blocks(storage.read_blocks(url), activity.note, copy))


def _on_disk(location: str) -> AbstractContextManager[str]:
    """A remote file is verified on its way there."""
    return nullcontext(storage.normalize(location)) if storage.is_local(location) else local_copy(location, _download)


def _verify_zip(file: IO[bytes], location: str) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            whole = len(archive.comment) in (0, _SEAL_BYTES)
            for entry in archive.infolist():
                with archive.open(entry) as member:  # it compares the checksum at its end
                    while member.read(_BLOCK):
                        activity.note()
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError, zlib.error):
        whole = False
    if not whole:
        raise DamagedCheckpoint(f"{location} is truncated, corrupt or no checkpoint")


def read_file(location: str, weights_only: bool = True) -> Any:
    """Tensors are mapped from disk, so they cost memory only as they are read."""
    try:
        with _on_disk(location) as path:
            return torch.load(path, "cpu", weights_only=weights_only, mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{location} holds Python objects besides tensors and plain data, and loading those could run code. If you "
            "trust it, load it with weights_only=False."
        ) from error
    except DamagedCheckpoint:
        raise
    except RuntimeError as error:
        raise DamagedCheckpoint(f"{location} cannot be read as a checkpoint ({brief(error)})") from error


def check_version(checkpoint: dict[str, Any], source: str = "This checkpoint") -> None:
    if (version := checkpoint.get(VERSION_KEY, 0)) > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning_cosmos."
        )
