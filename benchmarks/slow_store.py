"""Just enough of S3 to take and return one large object, at a set latency and speed.

moto would measure itself: it hashes what it receives, and reads a whole object for each range of it. This server
checks no signature and no checksum.
"""

import re
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from threading import Lock
from urllib.parse import parse_qs, urlsplit

_CHUNK = 1 << 20


class Store(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, capacity: int, latency: float, bytes_per_second: float) -> None:
        super().__init__(("127.0.0.1", 0), Request)
        self.latency, self.bytes_per_second = latency, bytes_per_second
        self.objects: dict[str, list[memoryview]] = {}
        self.parts: dict[int, memoryview] = {}
        self._memory = memoryview(bytearray(b"\1") * capacity)  # touched now, and not while a client is timed
        self._used, self._lock = 0, Lock()

    def clear(self) -> None:
        self.objects, self.parts, self._used = {}, {}, 0

    def allocate(self, size: int) -> memoryview:
        with self._lock:
            self._used += size
            return self._memory[self._used - size : self._used]


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Store

    def serve(self) -> None:
        store, url = self.server, urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        body = store.allocate(int(self.headers.get("Content-Length", 0)))
        self.move(self.rfile.readinto, [body])
        time.sleep(store.latency)
        if "uploads" in query:
            store.clear()
            self.answer(200, [b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"])
        elif "partNumber" in query:
            store.parts[int(query["partNumber"][0])] = body
            self.answer(200, [])
        elif "uploadId" in query:
            store.objects[url.path] = [store.parts[number] for number in sorted(store.parts)]
            self.answer(200, [b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"])
        elif url.path.strip("/").count("/") == 0:  # the bucket, which lists as empty
            self.answer(200, [b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"])
        elif url.path not in store.objects:
            self.answer(404, [b"<Error><Code>NoSuchKey</Code></Error>"])
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, end, pieces = int(wanted[1]), int(wanted[2]) + 1, []
            for part in store.objects[url.path]:
                pieces.append(part[max(start, 0) : max(end, 0)])
                start, end = start - len(part), end - len(part)
            self.answer(206, pieces)
        else:
            self.answer(200, store.objects[url.path])

    do_GET = do_HEAD = do_PUT = do_POST = serve

    def answer(self, status: int, pieces: list[bytes] | list[memoryview]) -> None:
        self.send_response_only(status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(sum(map(len, pieces))))
        self.end_headers()
        if self.command != "HEAD":
            self.move(self.wfile.write, pieces)

    def move(self, transfer: Callable[[memoryview], object], pieces: list[bytes] | list[memoryview]) -> None:
        due = time.monotonic()
        for piece in map(memoryview, pieces):
            for start in range(0, len(piece), _CHUNK):
                transfer(chunk := piece[start : start + _CHUNK])
                due += len(chunk) / self.server.bytes_per_second
                time.sleep(max(0.0, due - time.monotonic()))


def serve(port: Connection, capacity: int, latency: float, bytes_per_second: float) -> None:
    store = Store(capacity, latency, bytes_per_second)
    port.send(store.server_port)
    store.serve_forever()
