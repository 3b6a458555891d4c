"""Large S3 objects, moved in parts over several connections: a single one is slow, and idles between requests."""

import io
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from lightning_cosmos.storage.background import Background, Progress

T = TypeVar("T")

PART_BYTES = 16 << 20
MOST_AT_ONCE = 16
_FEWEST_AT_ONCE = 4
_QUICK_SECONDS = 5.0
_PLANNED_PARTS = 5000  # S3 takes 10,000, and a caller only estimates the size


class _InFlight(Generic[T]):
    """Requests under way, oldest first. A slow link gets few, or none of them would end within a time limit."""

    def __init__(self) -> None:
        self._requests: deque[tuple[float, Background[T]]] = deque()
        self._width = _FEWEST_AT_ONCE

    def __len__(self) -> int:
        return len(self._requests)

    def is_full(self) -> bool:
        return len(self) >= min(self._width, MOST_AT_ONCE)

    def start(self, request: Callable[[], T]) -> None:
        self._requests.append((time.monotonic(), Background(request, "cosmos-part")))

    def finish_oldest(self) -> T:
        began, request = self._requests.popleft()
        request.done(None)
        quick = time.monotonic() - began < _QUICK_SECONDS
        self._width = min(self._width + 3, MOST_AT_ONCE) if quick else max(self._width - 1, _FEWEST_AT_ONCE)
        return request.result()


def download(fs: Any, path: str) -> Iterator[bytes]:
    """An object's bytes, in order."""
    before = fs.info(path)
    size = before["size"]
    requests: _InFlight[bytes] = _InFlight()
    for start in range(0, size, PART_BYTES):
        while requests.is_full():
            yield requests.finish_oldest()
        requests.start(partial(fs.cat_file, path, start=start, end=min(start + PART_BYTES, size)))
    while requests:
        yield requests.finish_oldest()
    if fs.info(path).get("ETag") != before.get("ETag"):
        raise OSError(f"{path} was replaced while it was being read")


class Upload(io.RawIOBase):
    """A new object, which appears at `commit`. All parts but the last have one size, as Cloudflare R2 demands."""

    def __init__(self, fs: Any, path: str, expected_bytes: int, progress: Progress) -> None:
        bucket, key, _ = fs.split_path(path)
        self._call = partial(fs.call_s3, Bucket=bucket, Key=key)
        self._part_bytes = max(PART_BYTES, expected_bytes // _PLANNED_PARTS)
        self._progress = progress
        self._part = io.BytesIO()
        self._id: str | None = None
        self._requests: _InFlight[dict[str, Any]] = _InFlight()
        self._sent: list[dict[str, Any]] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        while rest:
            if self._part.tell() == self._part_bytes:
                self._send_part()
            rest = rest[self._part.write(rest[: self._part_bytes - self._part.tell()]) :]
        return memoryview(data).nbytes

    def _send_part(self) -> None:
        self._id = self._id or self._call("create_multipart_upload")["UploadId"]
        while self._requests.is_full():
            self._finish_part()
        number, body, self._part = len(self._sent) + len(self._requests) + 1, self._part.getvalue(), io.BytesIO()
        self._requests.start(partial(self._call, "upload_part", UploadId=self._id, PartNumber=number, Body=body))

    def _finish_part(self) -> None:
        answer = self._requests.finish_oldest()
        receipt: dict[str, Any] = {key: answer[key] for key in ("ETag", "ChecksumSHA256") if key in answer}
        self._sent.append({"PartNumber": len(self._sent) + 1, **receipt})
        self._progress()

    def commit(self) -> None:
        if self._id is None:
            self._call("put_object", Body=self._part.getvalue())
            return
        self._send_part()
        while self._requests:
            self._finish_part()
        self._call("complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": self._sent})

    def discard(self) -> None:
        if self._id is not None:
            with suppress(Exception):  # what is left is cleared after the next checkpoint
                self._call("abort_multipart_upload", UploadId=self._id)
