"""A loopback relay in front of the moto server, which can refuse writes, fail now and then, freeze or vanish."""

import http.client
import os
import random
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from unittest.mock import patch

import s3fs
from botocore.retries.standard import ExponentialBackoff


def refusal(status, code):
    answer = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    return status, [("Content-Length", len(answer))], answer


@contextmanager
def unreliable_store():
    """Set `mode` to "ok", "deny" (writes only), "frozen" or "gone". It hits the paths that contain `only`.

    "flaky" fails 1 request in 10 with a 500 or a 503, and "plain" has no conditional writes. `delay` is in seconds.
    """
    upstream = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    store = SimpleNamespace(mode="ok", only="", delay=0, written=0, read=0, failed=0, parts=[], at_once=0)
    thaw, chance, under_way = threading.Event(), random.Random(0), set()

    class Relay(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            mode = store.mode if store.only in self.path else "ok"
            under_way.add(self)
            store.at_once = max(store.at_once, len(under_way))
            time.sleep(store.delay)
            under_way.remove(self)
            while mode == store.mode == "frozen" and not thaw.wait(0.05):
                pass
            if mode in ("gone", "frozen"):
                self.close_connection = True
                return
            if mode == "deny" and self.command in ("PUT", "POST"):
                status, headers, answer = refusal(403, "AccessDenied")
            elif mode == "plain" and self.command == "PUT" and any(key.startswith("If-") for key in self.headers):
                status, headers, answer = refusal(501, "NotImplemented")
            elif mode == "flaky" and chance.random() < 0.1:
                store.failed += 1
                status, headers, answer = refusal(*chance.choice([(500, "InternalError"), (503, "ServiceUnavailable")]))
            else:
                store.parts += [len(body)] if "partNumber=" in self.path else []
                store.written += len(body)
                connection = http.client.HTTPConnection(upstream)
                connection.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                response = connection.getresponse()
                status, headers, answer = response.status, response.getheaders(), response.read()
                store.read += len(answer)
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else answer)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    server.handle_error = lambda *_: None  # clients that gave up
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        with patch.object(ExponentialBackoff, "delay_amount", return_value=0.01):  # as many attempts, sooner
            yield store
    finally:
        thaw.set()
        server.shutdown()
        server.server_close()
        os.environ["AWS_ENDPOINT_URL"] = f"http://{upstream}"
        s3fs.S3FileSystem.clear_instance_cache()
