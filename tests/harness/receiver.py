"""An HTTP server on loopback that records requests. `?status=&to=&sleep=` script its answer."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        script = dict(parse_qsl(urlsplit(self.path).query))
        self.status = int(script.get("status", self.server.status))
        time.sleep(float(script.get("sleep", 0)))
        with contextlib.suppress(OSError):
            self.send_response(self.status)
            self.send_header("Location", script.get("to", "/"))
            self.send_header("Set-Cookie", "session=1")
            self.end_headers()
            self.wfile.write(b'{"ok": true}')

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.status = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
