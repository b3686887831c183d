"""Serves an ASGI application with granian, inside this process."""

import logging
from typing import Any

from granian.constants import HTTPModes, Interfaces
from granian.http import HTTP1Settings
from granian.server.embed import Server

from tidegate.service import ports

# A request's headers must arrive this soon after the connection opens or the last answer ends.
IDLE_SECONDS = 20


def create(
    application: Any,
    host: str,
    port: int,
    flag: str,
    connections: int = 64,
    *,
    shared: bool = False,
) -> Server:
    logging.getLogger("_granian").setLevel(logging.ERROR)
    # The server is embedded, so that killing this one process leaves no worker on the port.
    return Server(
        application,
        # granian shares its port, so it would split the traffic with whoever has it already.
        address=ports.check_free(host, port, flag, shared=shared),
        port=port,
        interface=Interfaces.ASGINL,
        # granian has no time limit while it waits to tell HTTP/1 from HTTP/2, nor for HTTP/2.
        http=HTTPModes.http1,
        http1_settings=HTTP1Settings(header_read_timeout=1000 * IDLE_SECONDS),
        websockets=False,
        backlog=4096,
        backpressure=connections,
        log_enabled=False,
    )
