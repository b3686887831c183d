"""Reads and makes OpenTelemetry spans, which are exported only if an OTLP endpoint is set.

Spans are sent once they have ended, with ids that are worked out beforehand. So a worker can pass
a step's span on without loading the SDK.
"""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tidegate.service.span_export import Exporter

# A later version of the header may add fields, which are ignored.
_TRACEPARENT = re.compile(
    r"(?!ff)(00)?(?(1)|(?!00)[0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})"
    r"-([0-9a-f]{2})(?(1)|(?:-.*)?)"
)
_STATE_MEMBER = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=[ -+\--<>-~]{1,256}")
_MOST_MEMBERS = 32
# These bits mean "sampled" and "random trace id". The others must be passed on as zero.
_KNOWN_FLAGS = 0b11
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Span(NamedTuple):
    trace: str
    id: str
    flags: str = "01"

    @classmethod
    def of(cls, traceparent: str | None) -> "Span | None":
        match = _TRACEPARENT.fullmatch((traceparent or "").strip())
        return cls(match[2], match[3], f"{int(match[4], 16) & _KNOWN_FLAGS:02x}") if match else None

    @property
    def traceparent(self) -> str:
        return "-".join(("00", *self))

    def child(self, *names: object) -> "Span":
        return self._replace(id=hashlib.sha256(repr((self.id, names)).encode()).hexdigest()[:16])


def parent(headers: Sequence[tuple[str, str]]) -> Span | None:
    """Returns the sender's span, unless `traceparent` is missing, invalid or sent twice."""
    sent = [value for name, value in headers if name == "traceparent"]
    return Span.of(sent[0]) if len(sent) == 1 else None


def state(headers: Sequence[tuple[str, str]]) -> str | None:
    """Returns the sender's `tracestate`, which counts only beside a valid `traceparent`."""
    sent = ",".join(value for name, value in headers if name == "tracestate")
    members = list(filter(None, (member.strip(" \t") for member in sent.split(","))))
    valid = len(members) <= _MOST_MEMBERS and all(map(_STATE_MEMBER.fullmatch, members))
    return ",".join(members) if members and valid and parent(headers) else None


def root() -> Span:
    return Span(os.urandom(16).hex(), os.urandom(8).hex())


@cache
def enabled() -> bool:
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    return not disabled and any(map(os.environ.get, _ENDPOINTS))


_exporters: list["Exporter"] = []


def start(service: str) -> None:
    if enabled():
        from tidegate.service.span_export import Exporter

        _exporters.append(Exporter(service))


def emit(
    name: str,
    span: Span,
    parent: Span | None,
    times: tuple[datetime, datetime],
    attributes: Mapping[str, str | int],
    error: str | None = None,
    state: str | None = None,
) -> None:
    for exporter in _exporters:
        exporter.emit(name, span, parent, times, attributes, error, state)


def flush() -> None:
    for exporter in _exporters:
        exporter.flush()
