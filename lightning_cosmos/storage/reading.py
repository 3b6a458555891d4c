"""Opening the user's files, and the errors for those that cannot be used."""

import hashlib
import os
from collections.abc import Iterator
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


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 with its byte order mark, or cp1252."""
    try:
        text = data.decode("utf-8-sig")  # not left to the guesser, which takes some valid UTF-8 for cp1252
    except UnicodeDecodeError:
        text = str(from_bytes(data, cp_isolation=["utf_16", "cp1252"], threshold=0.5).best() or "\0")
    if "\0" in text:
        raise UnreadableFile("not text in UTF-8, UTF-16 or cp1252, or it holds NUL bytes; save it as UTF-8")
    return text


def local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def remote_stamp(details: dict[str, Any]) -> str:
    versions = (details.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return f"{details['size']}-{next(filter(None, versions), '')}".replace('"', "")
