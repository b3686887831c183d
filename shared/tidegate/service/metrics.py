"""Holds the Prometheus registry in which each service defines its metrics, and reports them."""

import os
import socket
import zlib

import msgspec
from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 5, 15, 60, 300, 1800)

disable_created_metrics()  # type: ignore[no-untyped-call]
registry = CollectorRegistry()


class Report(msgspec.Struct):
    """One process's metrics, as it sends them to a gateway that asks."""

    service: str
    process: str
    # The text is compressed, so that the metrics of thousands of flows fit one message.
    packed: bytes

    @property
    def text(self) -> str:
        return zlib.decompress(self.packed).decode()


def text() -> bytes:
    return generate_latest(registry)


def process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def report(service: str) -> Report:
    return Report(service, process(), zlib.compress(text(), 1))
