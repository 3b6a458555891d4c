"""Opening the user's files, and the errors for those that cannot be used."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from charset_normalizer import from_bytes

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, brief

# s3fs reads 50 MB ahead by default, far more than one clip needs.
_REMOTE_BLOCK_BYTES = 2 << 20


class UnreadableFile(InputError):
    """One file cannot be used. The message is the reason and the remedy; the caller adds the name."""


class UnavailableFile(UnreadableFile):
    """The storage failed, which says nothing about the file's content. Another try may succeed."""


@contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise UnavailableFile("the file is missing or a broken link; restore it or remove the link") from error
    except PermissionError as error:
        raise UnavailableFile("permission denied; make the file readable") from error
    except Exception as error:  # remote stores raise their own types
        raise UnavailableFile(f"cannot be read ({brief(error)}); check the disk or the connection") from error


class Source:
    """An open file that remembers a storage failure, which decoders would report as damage or as an early end."""

    def __init__(self, location: storage.Location) -> None:
        self.location = storage.normalize(location)
        self.is_local = storage.is_local(self.location)
        self._failure: UnavailableFile | None = None
        self._file: IO[bytes]
        with _storage_errors():
            if self.is_local:
                self._file = open(self.location, "rb")  # noqa: SIM115
                status = os.fstat(self._file.fileno())
                self.size, self.stamp = status.st_size, local_stamp(status)
            else:
                fs, path = storage.filesystem(self.location)
                self._file = fs.open(path, "rb", block_size=_REMOTE_BLOCK_BYTES)
                details = getattr(self._file, "details", None) or fs.info(path)  # S3 has asked already
                self.size, self.stamp = details["size"], remote_stamp(details)

    def read(self, count: int = -1) -> bytes:
        if self._failure is None:
            try:
                with _storage_errors():
                    return self._file.read(count)
            except UnavailableFile as failure:
                self._failure = failure
        return b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._file.tell(), self.size)[whence]
        return self._file.seek(min(position, self.size)) if position >= 0 else -1

    def tell(self) -> int:
        return self._file.tell()

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def digest(self) -> str:
        self.seek(0)
        content = hashlib.sha256()
        while block := self.read(1 << 20):
            content.update(block)
        return content.hexdigest()[:16]

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()
        self.raise_failure()


def read_whole(location: storage.Location, max_bytes: int) -> bytes:
    with Source(location) as source:
        if source.size > max_bytes:
            raise UnreadableFile(f"{source.size:,} bytes is over the limit of {max_bytes:,}; shorten the file")
        return source.read()


def decode_text(data: bytes, warn: Callable[[str], None]) -> str:
    """UTF-8, UTF-16 or cp1252. Short texts in other encodings pass for cp1252, so `warn` is told of that one."""
    if data.startswith(b"version https://git-lfs"):
        raise UnreadableFile("a Git LFS pointer, not the file itself; run `git lfs pull`")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        text = _as_cp1252(data, error, warn)
    if "\0" in text:
        raise UnreadableFile("it holds NUL bytes, so it is damaged or no plain text; save it as UTF-8")
    return text.lstrip("\ufeff")


def _as_cp1252(data: bytes, error: UnicodeDecodeError, warn: Callable[[str], None]) -> str:
    line = error.object.count(b"\n", 0, error.start) + 1
    rest = data.decode("utf-8", "ignore")
    if len(rest) - len(rest.encode("ascii", "ignore")) >= len(data) - len(rest.encode()):  # more good than bad
        raise UnreadableFile(f"line {line} has a byte from another encoding; retype it, and save it as UTF-8")
    text = data.decode("cp1252", "replace")
    # The library also refuses short Western texts that are rich in signs, so it judges only those with a foreign word.
    is_foreign = re.search(rb"[\x80-\xff]{3}", data) and not from_bytes(data, cp_isolation=["cp1252"], threshold=0.5)
    if is_foreign or "\ufffd" in text or error.encoding != "utf-8":
        raise UnreadableFile(f"line {line} is not text in UTF-8, UTF-16 or cp1252; save it as UTF-8")
    sample = text[max(error.start - 20, 0) : error.start + 20].strip()
    warn(f"not UTF-8, so it is read as cp1252 ({sample!r} on line {line}); if that looks wrong, save it as UTF-8")
    return text


def local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def remote_stamp(details: dict[str, Any]) -> str:
    versions = (details.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return f"{details['size']}-{next(filter(None, versions), '')}".replace('"', "")
