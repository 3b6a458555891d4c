"""Best-effort writes for metrics and previews: they never stall a run, and never end one.

A remote write goes to a spool folder on local disk, and one thread uploads from there, so memory stays bounded
however long the store is away. The thread exists only while there is work.
"""

import functools
import os
import shutil
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from lightning_cosmos import storage
from lightning_cosmos.errors import brief, log

PATIENCE_SECONDS = 20.0  # how long `flush` waits for a store that takes nothing
_WARN_EVERY_SECONDS = 300.0


class _Uploader:
    def __init__(self) -> None:
        self.spool = storage.cache_dir("unsent") / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._changed = threading.Condition()
        self._pending: dict[str, object] = {}  # URL -> a token of its newest content
        self._thread: threading.Thread | None = None
        self._waiting_since = 0.0  # the last success, or when work arrived at an idle uploader
        self._warned_at = -_WARN_EVERY_SECONDS

    def _spooled(self, url: str) -> Path:
        return self.spool / storage.redact(url).replace("://", "/").replace("..", "__")

    def submit(self, url: str, data: bytes) -> None:
        with self._changed:
            path = self._spooled(url)
            path.parent.mkdir(parents=True, exist_ok=True)
            fresh = self.spool / "incoming"
            fresh.write_bytes(data)
            fresh.replace(path)  # an upload in progress keeps reading the older content
            if not self._pending:
                self._waiting_since = time.monotonic()
            self._pending[url] = object()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="cosmos-uploads", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        delay = 0.25
        while True:
            with self._changed:
                if not self._pending:
                    self._thread = None
                    self._changed.notify_all()
                    return
                url, token = next(iter(self._pending.items()))
            try:
                storage.copy(self._spooled(url), url)
            except Exception as error:
                self.warn(
                    f"cannot write {storage.redact(url)} ({brief(error)}). Keeping it in {self.spool} and retrying."
                )
                with self._changed:
                    if url in self._pending:  # to the back, so that one bad target does not block the rest
                        self._pending[url] = self._pending.pop(url)
                    self._changed.wait(delay)
                delay = min(2 * delay, 5.0)
                continue
            delay = 0.25
            with self._changed:
                self._waiting_since = time.monotonic()
                if self._pending.get(url) is token:
                    del self._pending[url]
                    self._spooled(url).unlink(missing_ok=True)

    def warn(self, message: str) -> None:
        if time.monotonic() - self._warned_at >= _WARN_EVERY_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(message)

    def drain(self) -> bool:
        with self._changed:
            thread = self._thread
            self._changed.notify_all()  # cuts a pause between retries short
            while self._thread is not None:
                left = self._waiting_since + PATIENCE_SECONDS - time.monotonic()
                if left <= 0:
                    return False
                self._changed.wait(left)
        if thread is not None:
            thread.join()
        return True

    def abandon(self) -> int:
        with self._changed:
            count = len(self._pending)
            self._pending.clear()
            self._changed.notify_all()
        return count


_uploader_of = functools.cache(lambda process: _Uploader())  # a fork does not inherit the thread


def _uploader() -> _Uploader:
    return _uploader_of(os.getpid())


def put(location: storage.Location, data: bytes) -> bool:
    """Write a file, in the background if it is remote; False if no disk took it. The newest write to a URL wins."""
    try:
        if storage.is_local(location):
            storage.write_bytes(location, data)
        else:
            _uploader().submit(storage.normalize(location), data)
    except OSError as error:
        _uploader().warn(f"cannot write {storage.redact(os.fspath(location))} ({brief(error)}). Training goes on.")
        return False
    return True


def drain() -> bool:
    """Wait for pending uploads while the store makes progress. True if none is left."""
    return _uploader().drain()


def flush() -> bool:
    """Like `drain`, at the end of a run: what could not be sent stays on local disk, and the user is told where."""
    uploader = _uploader()
    if uploader.drain():
        with suppress(OSError):
            shutil.rmtree(uploader.spool)
        return True
    _uploader_of.cache_clear()
    log.warning(
        f"{uploader.abandon()} file(s) could not be uploaded; copy them to the store once it is back. They are kept in "
        f"{uploader.spool}."
    )
    return False
