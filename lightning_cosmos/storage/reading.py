"""Listing and opening the user's files, and the errors for those that cannot be used."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, brief
from lightning_cosmos.storage import Location

# s3fs reads 50 MB ahead by default, far more than one clip needs.
_REMOTE_BLOCK_BYTES = 2 << 20
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})


class UnreadableFile(InputError):
    """One file cannot be used. The message is the reason and the remedy; the caller adds the name."""


class UnavailableFile(UnreadableFile):
    """The storage failed, which says nothing about the file's content. Another try may succeed."""


class Skipped(NamedTuple):
    path: str
    reason: str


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

    def __init__(self, location: Location) -> None:
        self.location = storage.normalize(location)
        self.is_local = storage.is_local(self.location)
        self._failure: UnavailableFile | None = None
        self._file: IO[bytes]
        with _storage_errors():
            if self.is_local:
                self._file = open(self.location, "rb")  # noqa: SIM115
                status = os.fstat(self._file.fileno())
                self.size, self.stamp = status.st_size, _local_stamp(status)
            else:
                fs, path = storage.filesystem(self.location)
                self._file = fs.open(path, "rb", block_size=_REMOTE_BLOCK_BYTES)
                details = getattr(self._file, "details", None) or fs.info(path)  # S3 has asked already
                self.size, self.stamp = details["size"], _remote_stamp(details)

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


def read_whole(location: Location, max_bytes: int) -> bytes:
    with Source(location) as source:
        if source.size > max_bytes:
            raise UnreadableFile(f"{source.size:,} bytes is over the limit of {max_bytes:,}; shorten the file")
        return source.read()


def list_files(root: str) -> tuple[dict[str, str], list[Skipped]]:
    """Each visible file's relative path with a stamp that changes when the file does, and the unreadable folders."""
    try:
        return _list_local(root) if storage.is_local(root) else (_list_remote(root), [])
    except FileNotFoundError:
        raise InputError(f"the data folder {root} does not exist; check the path") from None
    except NotADirectoryError:
        raise InputError(f"{root} is a file; give the folder that holds the clips or images") from None
    except Exception as error:
        raise InputError(f"cannot list {root} ({brief(error)}); check the path and your access to it") from error


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def _list_local(root: str) -> tuple[dict[str, str], list[Skipped]]:
    stamps: dict[str, str] = {}
    unreadable = []
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        folder = os.path.realpath(f"{root}/{prefix}")
        if folder in ancestors:  # a link that leads back up
            continue
        try:
            entries = os.scandir(folder)
        except OSError as error:
            if not prefix:
                raise
            unreadable.append(Skipped(prefix, f"the folder cannot be listed ({error.strerror}); make it readable"))
            continue
        with entries:
            for entry in entries:
                if _is_hidden(entry.name):
                    continue
                try:
                    if entry.is_file():
                        stamps[prefix + entry.name] = _local_stamp(entry.stat())
                    elif entry.is_dir():
                        pending.append((f"{prefix}{entry.name}/", (*ancestors, folder)))
                    else:
                        entry.stat()  # raises for a broken link; pipes and devices are left out
                except OSError:
                    stamps[prefix + entry.name] = "unavailable"  # opening it will give the reason
    return stamps, unreadable


def _list_remote(root: str) -> dict[str, str]:
    fs, folder = storage.filesystem(root)
    prefix = folder.rstrip("/") + "/"
    found = fs.find(folder, detail=True)
    if not found:
        raise FileNotFoundError(root)
    if list(found) == [folder]:
        raise NotADirectoryError(root)
    return {
        path[len(prefix) :]: _remote_stamp(details)
        for path, details in found.items()
        if path.startswith(prefix) and not any(map(_is_hidden, path[len(prefix) :].split("/")))
    }


def _local_stamp(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def _remote_stamp(details: dict[str, Any]) -> str:
    versions = (details.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return f"{details['size']}-{next(filter(None, versions), '')}".replace('"', "")
