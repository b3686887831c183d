"""Finds out whether an address can be listened on, and if not, why."""

import errno
import socket

from tidegate.basics.errors import CannotStart


def check_free(host: str, port: int, flag: str = "--port", *, shared: bool = False) -> str:
    """Raises CannotStart unless the port can be listened on. Returns the host's IP address."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        socket.create_server(address, family=family, reuse_port=shared).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} on {host} is already in use; choose another with {flag}"
            raise CannotStart(message) from None
        raise CannotStart(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return str(address[0])


def any_free() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])
