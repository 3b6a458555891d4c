"""One process at a time in an S3 folder. S3 has no locks, so the holder keeps rewriting a small object.

The holder also locks a file on its machine, so another process there can tell at once whether it is alive.
"""

import hashlib
import os
import platform
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from fsspec.asyn import sync

from lightning_cosmos import storage
from lightning_cosmos.errors import brief, log, printable

LEASE_FILE = ".lease"
RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 60.0
_STORE_SECONDS = 30.0


class Taken(Exception):
    """Its text names the holder."""


class _Seen(NamedTuple):
    holder: bytes  # a line that names it, and one that is its alone
    etag: str
    age: float  # by the store's own clock, as those of two machines may differ

    @property
    def name(self) -> str:
        return printable(self.holder.partition(b"\n")[0][:200].decode(errors="replace")) or "unnamed"


class _Lease:
    def __init__(self, folder: str) -> None:
        self.folder, self.url = folder, storage.join(folder, LEASE_FILE)
        self.me = f"pid {os.getpid()} on {platform.node()}\n{uuid.uuid4().hex}".encode()
        self._fs, path = storage.filesystem(self.url)
        bucket, key, _ = self._fs.split_path(path)
        self._object = {"Bucket": bucket, "Key": key}

    def sign_of_life(self, holder: bytes) -> Path:
        """Named for this machine too: a cache that several share may not share its locks."""
        name = hashlib.sha256(platform.node().encode() + holder).hexdigest()[:24]
        return storage.cache_dir("leases", self.folder) / name

    def read(self) -> _Seen | None:
        def request() -> _Seen:
            answer = self._fs.call_s3("get_object", **self._object)
            holder = sync(self._fs.loop, answer["Body"].read).rpartition(b"\n")[0]
            now = answer["ResponseMetadata"]["HTTPHeaders"].get("date")
            age = (parsedate_to_datetime(now) - answer["LastModified"]).total_seconds() if now else 0
            return _Seen(holder, answer["ETag"], max(0, age - 1))  # both times are in whole seconds

        with suppress(FileNotFoundError):
            return storage.within(_STORE_SECONDS, request)
        return None

    def write(self, **condition: str) -> None:
        body = b"%s\n%d" % (self.me, time.time_ns())
        storage.within(_STORE_SECONDS, lambda: self._fs.call_s3("put_object", Body=body, **self._object, **condition))

    def outlast(self, seen: _Seen) -> _Seen | None:
        """Wait until its holder is known to be gone, and return what that left. Raises Taken if it is alive."""
        if os.path.exists(sign := self.sign_of_life(seen.holder)):
            try:
                with FileLock(sign, blocking=False):
                    return seen
            except Timeout:
                raise Taken(seen.name) from None
        deadline = time.monotonic() + EXPIRY_SECONDS - seen.age
        if seen.age < EXPIRY_SECONDS:
            log.info(
                f"{storage.redact(self.folder)} was in use by {seen.name}. Waiting up to "
                f"{EXPIRY_SECONDS - seen.age:.0f} s to see whether it still is."
            )
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 10)
            if (now := self.read()) is None:
                return None
            if now.etag != seen.etag:
                raise Taken(now.name)
        return seen

    def claim(self, left: _Seen | None) -> None:
        try:
            self.write(**({"IfMatch": left.etag} if left else {"IfNoneMatch": "*"}))
        except OSError:  # another was quicker, the answer got lost, or this store has no conditional writes
            if (now := self.read()) and now.holder != self.me and not (left and now.etag == left.etag):
                raise Taken(now.name) from None
            self.write()
        if left:
            with suppress(OSError):
                self.sign_of_life(left.holder).unlink()

    def keep(self, stop: threading.Event, on_loss: Callable[[str], object]) -> None:
        while not stop.wait(RENEW_SECONDS):
            with suppress(Exception):  # training goes on while the store is away
                if (now := self.read()) and now.holder != self.me:
                    on_loss(now.name)
                    return
                if not stop.is_set():
                    self.write()

    def release(self, keeper: storage.Background[None]) -> None:
        if keeper.done(None) and (now := self.read()) and now.holder == self.me:
            self._fs.call_s3("delete_object", **self._object)
        self.sign_of_life(self.me).unlink(missing_ok=True)


@contextmanager
def leased(folder: str, on_loss: Callable[[str], object]) -> Iterator[None]:
    """Raises Taken if a live process holds the folder, and the store's error if that cannot be read.

    If another takes over while this one is suspended or cut off, a thread calls `on_loss` with its name.
    """
    lease, stop, keeper = _Lease(folder), threading.Event(), None
    seen = lease.read()
    left = seen and lease.outlast(seen)
    alive = FileLock(lease.sign_of_life(lease.me), blocking=False)
    with suppress(OSError):  # without it, a restart here waits like one elsewhere
        alive.acquire()
    try:
        try:
            lease.claim(left)
            keeper = storage.Background(lambda: lease.keep(stop, on_loss), "cosmos-lease")
        except Taken:
            raise
        except Exception as error:  # a run that cannot write here can still save to its fallback folder
            log.warning(f"{storage.redact(folder)} cannot be locked ({brief(error)}); do not start a second run in it.")
        yield
    finally:
        stop.set()
        if keeper:
            with suppress(Exception):  # then it expires
                storage.within(RENEW_SECONDS, lambda: lease.release(keeper))
        alive.release()
