"""Encodes and decodes events as CloudEvents 1.0 JSON documents."""

import contextlib
from collections.abc import Iterator
from datetime import datetime
from functools import reduce
from operator import or_
from typing import Any

import msgspec
from msgspec import Struct

from tidegate.basics import wall_clock
from tidegate.basics.ids import new_id
from tidegate.model.events import Event, TriggerEvent


class _Outgoing(Struct, gc=False):
    specversion: str
    id: str
    source: str
    type: str
    time: datetime
    datacontenttype: str
    data: Event | msgspec.Raw


class Unreadable(Struct, frozen=True):
    """Stands for an event of a known type, or of none, whose content makes no sense."""

    cause: str


class _Typed(Struct):
    type: str


def event_types(parent: type[Event] = Event) -> Iterator[type[Event]]:
    for child in parent.__subclasses__():
        yield from event_types(child) if child.__subclasses__() else (child,)


_BODY = b',"body":"'
_encoder = msgspec.json.Encoder()
_envelopes = {
    kind.__name__: msgspec.defstruct(kind.__name__, [("data", kind)], tag_field="type", gc=False)
    for kind in event_types()
}
_decoder: "msgspec.json.Decoder[Any]" = msgspec.json.Decoder(reduce(or_, _envelopes.values()))


def encode(event: Event, service: str) -> bytes:
    source, kind = f"/tidegate/{service}", type(event).__name__
    wrapped = _Outgoing("1.0", new_id(), source, kind, wall_clock.now(), "application/json", event)
    return _encoder.encode(wrapped)


class _OfTopic(_Outgoing, omit_defaults=True, gc=False):
    causedby: str | None = None
    traceparent: str | None = None


def for_subscribers(trigger: TriggerEvent, body: msgspec.Raw) -> bytes:
    """Returns a topic's event with the topic's name as its type, and its body as plain JSON."""
    head = (
        "1.0",
        trigger.trigger_id,
        "/tidegate/topics",
        trigger.webhook or "",
        trigger.received_at,
    )
    return _encoder.encode(
        _OfTopic(*head, "application/json", body, trigger.caused_by, trigger.traceparent)
    )


def without_body(document: bytes) -> bytes:
    """Cuts the body out of a trigger's document, because decoding it takes most of the time."""
    key = document.find(_BODY)
    # A body follows its size, unlike a label or a journal's entry of that name.
    if key < 0 or not document[key - 1 : key].isdigit():
        return document
    end = document.find(b'"', key + len(_BODY))
    # Base64 has no escaped quote, which an emitted event's own JSON can have.
    is_whole = end > 0 and document[end - 1 : end] != b"\\"
    return document[:key] + document[end + 1 :] if is_whole else document


def decode(document: bytes) -> Event | Unreadable | None:
    """Returns None for a type that this release does not know, and never raises on damage."""
    try:
        event: Event = _decoder.decode(document).data
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, RecursionError):
            if msgspec.json.decode(document, type=_Typed).type not in _envelopes:
                return None
        return Unreadable(str(error)[:200])
    return event
