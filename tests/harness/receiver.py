"""An HTTP server on loopback that records requests. `?status=&to=&sleep=` script its answer."""

import base64
import contextlib
import copy
import json
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

# Answers that end the connection instead.
RESET, CLOSE = "reset", "close"


def _scripted(request):
    script = dict(parse_qsl(urlsplit(request.path).query))
    request.status = int(script.get("status", request.server.status))
    time.sleep(float(script.get("sleep", 0)))
    headers = {"Location": script.get("to", "/"), "Set-Cookie": "session=1", "Connection": "close"}
    return request.status, headers, b'{"ok": true}'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # How many requests this connection has carried before.
    reused = 0

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := copy.copy(self))
        self.reused += 1
        answer = self.server.answer(request)
        if answer in (RESET, CLOSE):
            self.close_connection = True
            if answer == RESET:
                linger = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                self.connection.close()
            return
        status, headers, body = answer
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            for line in value if isinstance(value, list) else [value]:
                self.send_header(name, line)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = answer

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextlib.contextmanager
def receiver(answer=_scripted, tls=None, handler=Handler, address="127.0.0.1"):
    """`answer(request)` gives a status, headers and a body. `tls` is a server's SSL context."""
    with _Server((address, 0), handler) as server:
        server.requests, server.status, server.answer = [], 200, answer
        server.url = f"{'https' if tls else 'http'}://{address}:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


BASIC = base64.b64encode(b"app:the-secret").decode()


class TokenApi:
    """It takes only the token that it issued last."""

    def __init__(self, **issued):
        self.issued, self.fetches, self.valid = issued, 0, None

    def __call__(self, request):
        if request.path != "/token":
            return (200 if request.headers["Authorization"] == self.valid else 401), {}, b""
        self.fetches += 1
        token = f"Issued-Token-{self.fetches}"
        self.valid = f"Bearer {token}"
        return 200, {}, json.dumps({"access_token": token} | self.issued).encode()
