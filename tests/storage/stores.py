"""A loopback relay in front of the moto server, which can refuse writes, freeze or vanish."""

import http.client
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import s3fs

DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@contextmanager
def unreliable_store():
    """Set `mode` to "ok", "deny" (writes only), "frozen" or "gone". It hits the paths that contain `only`."""
    upstream = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    store, thaw = SimpleNamespace(mode="ok", only="", written=0, read=0), threading.Event()

    class Relay(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            mode = store.mode if store.only in self.path else "ok"
            while mode == store.mode == "frozen" and not thaw.wait(0.05):
                pass
            if mode in ("gone", "frozen"):
                self.close_connection = True
                return
            if mode == "deny" and self.command in ("PUT", "POST"):
                status, headers, answer = 403, [("Content-Length", len(DENIED))], DENIED
            else:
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
            self.wfile.write(answer)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    server.handle_error = lambda *_: None  # clients that gave up
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.server_port}"
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        yield store
    finally:
        thaw.set()
        server.shutdown()
        server.server_close()
        os.environ["AWS_ENDPOINT_URL"] = f"http://{upstream}"
        s3fs.S3FileSystem.clear_instance_cache()
