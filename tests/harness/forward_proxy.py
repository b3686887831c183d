"""A proxy on loopback. It answers plain requests itself, and every tunnel leads to one server."""

import contextlib
import copy
import select
import socket

from tests.harness.receiver import Handler, receiver


class _Tunnels(Handler):
    def do_CONNECT(self):
        self.server.requests.append(copy.copy(self))
        self.close_connection = True
        self.send_response(self.server.status)
        self.end_headers()
        if self.server.status != 200:
            return
        with socket.create_connection(self.server.target.server_address) as far:
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


@contextlib.contextmanager
def forward_proxy(target=None, tls=None):
    with receiver(tls=tls, handler=_Tunnels) as proxy:
        proxy.target = target
        yield proxy
