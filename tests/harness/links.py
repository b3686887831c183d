"""A TCP proxy on loopback that can fall silent, or change what passes through it."""

import contextlib
import socket
import threading

from tests.harness.waiting import free_port


class Link:
    def __init__(self, target_port, change=lambda data: data):
        self.port = free_port()
        self.open = threading.Event()
        self.open.set()
        self._target, self._change = target_port, change
        self._server = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.open.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._server.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.open.wait()
                sink.sendall(self._change(data))
        with source, contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
