"""OpenTelemetry traces, off unless an OTLP endpoint is set.

Spans are sent once they have ended, with ids that are worked out beforehand. So a worker can pass
a step's span on without loading the SDK.
"""

import hashlib
import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tidegate.span_export import Exporter

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Span(NamedTuple):
    trace: str
    id: str
    flags: str = "01"

    @classmethod
    def of(cls, traceparent: str | None) -> "Span | None":
        match = _TRACEPARENT.fullmatch((traceparent or "").strip())
        return cls(*match.groups()) if match else None

    @property
    def traceparent(self) -> str:
        return "-".join(("00", *self))

    def child(self, *names: object) -> "Span":
        return self._replace(id=hashlib.sha256(repr((self.id, names)).encode()).hexdigest()[:16])


def root() -> Span:
    return Span(os.urandom(16).hex(), os.urandom(8).hex())


@cache
def enabled() -> bool:
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return not disabled and any(map(os.environ.get, _ENDPOINTS))


_exporters: list["Exporter"] = []


def start(service: str) -> None:
    if enabled():
        from tidegate.span_export import Exporter

        _exporters.append(Exporter(service))


def emit(
    name: str,
    span: Span,
    parent: Span | None,
    times: tuple[datetime, datetime],
    attributes: Mapping[str, str | int],
    error: str | None = None,
) -> None:
    for exporter in _exporters:
        exporter.emit(name, span, parent, times, attributes, error)


def flush() -> None:
    for exporter in _exporters:
        exporter.flush()
