"""Reading many files once each. What was found in each is kept in the user's cache, also by a scan that is stopped."""

import json
import os
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from lightning_cosmos import storage
from lightning_cosmos.errors import InputError, log, printable
from lightning_cosmos.storage.reading import UnavailableFile, UnreadableFile

FORMAT_VERSION = 6
_REMOTE_THREADS = 16
_REMOTE_PAUSES = (0.5, 2.0)  # seconds before each further try
_FILES_PER_ROUND = 512
_PROGRESS_SECONDS = 10
_SAVE_SECONDS = 60  # the most that SIGKILL can cost

# A file's stamp, why it cannot be used ("" if it can), and then what was read from it.
Record = list[Any]
Reader = Callable[[str], Record]


def reading_pool(root: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8) if storage.is_local(root) else _REMOTE_THREADS)


def current_records(root: str, readers: Mapping[str, Reader], stamps: Mapping[str, str]) -> dict[str, Record]:
    """A record for each file: from the cache where its stamp still matches, otherwise by reading it."""
    cached = load_cache(root, "files")
    records = {path: record for path in readers if (record := cached.get(path)) and record[0] == stamps[path]}
    stale = [path for path in readers if path not in records]
    if not stale:
        return records

    def read(path: str) -> None:
        records[path] = _read_record(f"{root}/{path}", readers[path], stamps[path])

    reported = saved = time.monotonic()
    with _sigterm_as_exit(), reading_pool(root) as pool:
        try:
            for start in range(0, len(stale), _FILES_PER_ROUND):
                for done, _ in enumerate(pool.map(read, stale[start : start + _FILES_PER_ROUND]), start + 1):
                    if (now := time.monotonic()) - reported > _PROGRESS_SECONDS:
                        reported = now
                        log.info(f"Indexing {printable(root)}: {done:,} of {len(stale):,} new files")
                    if now - saved > _SAVE_SECONDS:
                        save_cache(root, "files", records.copy())
                        saved = time.monotonic()
        finally:  # before waiting for the files in hand, which may take longer than a scheduler does
            pool.shutdown(wait=False, cancel_futures=True)
            save_cache(root, "files", records.copy())
    return records


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """Where SIGTERM would end the process on the spot, it unwinds as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def leave(number: int, frame: object) -> None:
        signal.signal(number, lambda *_: None)  # launchers send it again, which must not cut the save short
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _read_record(location: str, reader: Reader, stamp: str) -> Record:
    pauses = iter(_REMOTE_PAUSES)
    while True:
        try:
            return [stamp, "", *reader(location)]
        except UnavailableFile as error:
            if storage.is_local(location) or isinstance(error.__cause__, FileNotFoundError | PermissionError):
                return [None, str(error)]  # no stamp, so the next scan tries again
            if (pause := next(pauses, None)) is None:  # skipping would let an outage change the dataset
                raise InputError(f"{printable(location)} {error}") from error
            time.sleep(pause)
        except UnreadableFile as error:
            return [stamp, str(error)]


def _cache_header(body: bytes, key: str) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, "key": key, "crc32": zlib.crc32(body)}).encode()


def load_cache(root: str, name: str, key: str = "") -> dict[str, Any]:
    with suppress(OSError):
        header, _, body = (storage.cache_dir("index", root) / f"{name}.jsonl").read_bytes().partition(b"\n")
        if header == _cache_header(body, key):
            return json.loads(body)
    return {}


def save_cache(root: str, name: str, content: dict[str, Any], key: str = "") -> None:
    body = json.dumps(content, separators=(",", ":")).encode()
    with suppress(OSError):  # without a cache, the next scan is only slower
        storage.write_bytes(storage.cache_dir("index", root) / f"{name}.jsonl", _cache_header(body, key) + b"\n" + body)
