"""Files at a local path or any fsspec URL. Writes are atomic, and no name is ever read as a glob."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_cosmos.storage import activity, parts
from lightning_cosmos.storage.background import Background, Progress, persist, within  # noqa: F401
from lightning_cosmos.storage.redaction import redact  # noqa: F401

Location = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"

_BLOCK_BYTES = 4 << 20

_S3_OPTIONS: dict[str, Any] = {
    "use_listings_cache": False,
    "config_kwargs": {
        "connect_timeout": 5,  # stock settings wait minutes for a frozen store
        "read_timeout": 30,
        "retries": {"total_max_attempts": 5, "mode": "standard"},
        "max_pool_connections": 2 * parts.MOST_AT_ONCE,  # so that a transfer holds up no other request
    },
}
_S3FS_ATTEMPTS = 3  # for an answer that breaks off. On a dead connection they multiply the attempts above


def is_local(location: Location) -> bool:
    text = os.fspath(location)
    return "://" not in text or text.startswith(("file://", "local://"))


def is_s3(location: Location) -> bool:
    return os.fspath(location).startswith(("s3://", "s3a://"))


def normalize(location: Location) -> str:
    """An absolute path, or the URL without its trailing slash."""
    text = os.fspath(location)
    if not is_local(text):
        return text.rstrip("/")
    return os.path.abspath(os.path.expanduser(text.split("://", 1)[-1]))


def join(location: Location, *names: str) -> str:
    return "/".join([normalize(location), *names])


def name(location: Location) -> str:
    return normalize(location).rpartition("/")[2]


def parent(location: Location) -> str:
    return normalize(location).rpartition("/")[0] or "/"


def filesystem(location: Location) -> tuple[AbstractFileSystem, str]:
    url = normalize(location)
    if is_local(url):
        return LocalFileSystem(), url
    if not is_s3(url):
        return url_to_fs(url)
    fs, path = url_to_fs(url, **_S3_OPTIONS)
    fs.retries = _S3FS_ATTEMPTS
    return fs, path


def exists(location: Location) -> bool:
    """Unlike fsspec's, this raises when the store cannot answer."""
    fs, path = filesystem(location)
    try:
        fs.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def list_names(folder: Location) -> list[str]:
    """Sorted names directly inside a folder; none if it is missing. Raises when the store cannot answer."""
    fs, path = filesystem(folder)
    try:
        entries = [entry.rstrip("/") for entry in fs.ls(path, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(entry.rpartition("/")[2] for entry in entries if entry != path)


def open_read(location: Location) -> IO[bytes]:
    fs, path = filesystem(location)
    return open(path, "rb") if is_local(location) else fs.open(path, "rb")


def read_bytes(location: Location, start: int | None = None, end: int | None = None) -> bytes:
    fs, path = filesystem(location)
    return fs.cat_file(path, start=start, end=end)


def read_blocks(location: Location) -> Iterator[bytes]:
    """A file of any size, from start to end, in bounded memory."""
    if is_s3(location):
        for block in parts.download(*filesystem(location)):
            activity.note()
            yield block
        return
    with open_read(location) as file:
        yield from iter(lambda: file.read(_BLOCK_BYTES), b"")


@contextmanager
def open_atomic(
    location: Location,
    check: Callable[[str], None] | None = None,
    *,
    expected_bytes: int = 0,
    progress: Progress = lambda: None,
) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. `check` is given the written file, and raises to reject it.

    On S3, a file of over 156 GiB needs `expected_bytes`, and `progress` is called for each part that has arrived.
    """
    fs, path = filesystem(location)
    if is_s3(location):
        upload = parts.Upload(fs, path, expected_bytes, progress)
        try:
            yield cast(IO[bytes], upload)
            upload.commit()
        except BaseException:
            upload.discard()
            raise
        if check:
            check(normalize(location))
        return
    if not is_local(location):
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        stream = fs.open(path, "wb", autocommit=False)
        try:
            yield stream
            stream.close()
            stream.commit()
        except BaseException:
            with suppress(Exception):
                stream.discard()
            stream.closed = True  # or its destructor would go on uploading
            raise
        if check:
            check(normalize(location))
        return

    # The temporary file sits beside the target, because a rename is atomic only within one file system.
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    partial = f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if check:
            check(partial)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
    with suppress(OSError), ExitStack() as stack:  # makes the rename survive a power cut, where that is possible
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        os.fsync(descriptor)


def write_bytes(location: Location, data: bytes) -> None:
    with open_atomic(location) as file:
        file.write(data)


def copy(source: Location, target: Location) -> None:
    with open_atomic(target, expected_bytes=os.path.getsize(normalize(source)) if is_local(source) else 0) as writer:
        for block in read_blocks(source):
            writer.write(block)


def remove(location: Location) -> None:
    """Delete a file or a whole folder, if it is there."""
    fs, path = filesystem(location)
    with suppress(FileNotFoundError):
        if not is_local(location):
            for file in fs.find(path):
                fs.rm_file(file)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def abort_unfinished_writes(folder: Location, name_start: str) -> None:
    """S3 keeps, and charges for, the invisible parts of an upload that was killed."""
    fs, path = filesystem(folder)
    if is_s3(folder):
        bucket, _, prefix = path.partition("/")
        with suppress(OSError):  # it takes a permission of its own
            for upload in fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/").get("Uploads", []):
                if upload["Key"].startswith(f"{prefix}/{name_start}"):
                    fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])


def cache_dir(purpose: str, location: Location | None = None) -> Path:
    """A folder in the user's cache, optionally one that belongs to `location`. It is not created."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lightning_cosmos" / purpose
    if location is None:
        return root
    digest = hashlib.sha256(os.fsencode(normalize(location))).hexdigest()[:12]
    return root / f"{re.sub(r'[^A-Za-z0-9._-]', '_', name(location))[:60]}-{digest}"
