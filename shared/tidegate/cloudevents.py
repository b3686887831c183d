"""Events as CloudEvents 1.0 JSON documents."""

from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
from msgspec import Raw, Struct

from tidegate.events import Event
from tidegate.ids import new_id


class _Outgoing(Struct, gc=False):
    specversion: str
    id: str
    source: str
    type: str
    time: datetime
    datacontenttype: str
    data: Event


class _Incoming(Struct, gc=False):
    type: str
    time: datetime
    data: Raw


def event_types(parent: type[Event] = Event) -> Iterator[type[Event]]:
    for child in parent.__subclasses__():
        yield from event_types(child) if child.__subclasses__() else (child,)


_BODY = b',"body":"'
_encoder = msgspec.json.Encoder()
_envelope = msgspec.json.Decoder(_Incoming)
_decoders = {kind.__name__: msgspec.json.Decoder(kind) for kind in event_types()}


def encode(event: Event, service: str) -> bytes:
    source, kind = f"/tidegate/{service}", type(event).__name__
    return _encoder.encode(
        _Outgoing("1.0", new_id(), source, kind, datetime.now(UTC), "application/json", event)
    )


def without_body(document: bytes) -> bytes:
    """A trigger's document for those who need no body, and would spend most of their time on it."""
    # Within a string every quote is escaped, and base64 has none.
    key = document.find(_BODY)
    return (
        document
        if key < 0
        else document[:key] + document[document.index(b'"', key + len(_BODY)) + 1 :]
    )


def decode(document: bytes) -> Event | None:
    """None for a type that this release does not know."""
    envelope = _envelope.decode(document)
    decoder = _decoders.get(envelope.type)
    return decoder.decode(envelope.data) if decoder else None
