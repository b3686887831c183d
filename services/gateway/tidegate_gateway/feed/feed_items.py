"""Turns a stored event into what the feed shows to the operator and to readers."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from tidegate.model import json_schemas, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.stop_reasons import without_cause
from tidegate.store import streams
from tidegate.store.log import Entry
from tidegate_gateway.access.roles import WITHHELD

STREAMS = (streams.DEFINITIONS, streams.TRIGGERS, streams.RUNS)
DEFINITIONS = "DefinitionsChanged"
_NOT_FOR_READERS = (
    DEFINITIONS,
    "Acted",
    "OutputLogged",
    "ResultsStored",
    "StepsJournalled",
    "EventsEmitted",
    "EventsStaged",
    "StatesSaved",
    "StatesRestated",
)
# The feed leaves out these fields, which hold what a sender sent. The payload route gives that.
_CONTENT = ("body", "headers", "query", "object", "past", "labels")
_TRIGGER_ID = re.compile(rb'"(?:id|triggerId)":"([0-9a-f]{32})"')
_PRIVATE = ("journals", "emissions", "events", "states")
# These hold hashes of keys. A value such as a customer's number is easily guessed from its hash.
_KEY_HASHES = ("key", "keyTail", "changes")


class Item(NamedTuple):
    seq: int
    stream: int
    time: str
    type: str
    flows: Collection[str]
    document: bytes
    # This is the document as readers get it, and is empty if they may not see the event.
    for_readers: bytes
    # This is true for an event of a topic, whose name is then the type.
    of_topic: bool = False
    # The document may quote errors of these triggers.
    failed: Collection[str] = ()


class _Timed(msgspec.Struct):
    time: str


class _Envelope(msgspec.Struct):
    specversion: str
    id: str
    source: str
    type: str
    time: str
    datacontenttype: str
    data: dict[str, Any]


def _stream_of(address: str) -> int:
    kind = address.split(".")[1]
    if kind in ("definitions", "discards", "flows", "webhooks"):
        return STREAMS.index(streams.DEFINITIONS)
    return STREAMS.index(streams.TRIGGERS if kind == "triggers" else streams.RUNS)


STREAM_OF_TYPE = {
    kind: _stream_of(a) for a, kinds in json_schemas.CHANNELS.items() for kind in kinds
}


def of(catalog: Catalog, stream: int, entry: Entry) -> Item:
    try:
        if topic := subjects.topic_of(entry.subject):
            time = msgspec.json.decode(entry.data, type=_Timed).time
            return Item(entry.seq, stream, time, topic, (), entry.data, entry.data, of_topic=True)
        event = msgspec.json.decode(entry.data, type=_Envelope)
    except (ValueError, RecursionError):
        # An unreadable event is shown to no one, but must still move the reader's position on.
        return Item(entry.seq, stream, "", "", (), b"", b"")
    flows = [event.data["flow"]] if "flow" in event.data else []
    trigger = event.data.get("trigger", {})
    if STREAMS[stream] == streams.TRIGGERS:
        trigger = event.data
        webhook = catalog.webhooks_by_id.get(subjects.queue_owner(entry.subject))
        flows += [flow.name for flow in catalog.attached(webhook)] if webhook else []
    for key in _CONTENT:
        trigger.pop(key, None)
    event.data.pop("awaited", None)
    # These are emptied and not left out, since the event's schema requires them.
    event.data |= {key: type(event.data[key])() for key in _PRIVATE if key in event.data}
    document = msgspec.json.encode(event)
    for_readers = _for_readers(event, document)
    quotes = event.type == "FlowDeactivated" or b'"error"' in document
    failed = (
        {found.decode() for found in _TRIGGER_ID.findall(document, document.find(b'"data"'))}
        if quotes
        else ()
    )
    return Item(
        entry.seq, stream, event.time, event.type, flows, document, for_readers, False, failed
    )


def _for_readers(event: _Envelope, document: bytes) -> bytes:
    if event.type in _NOT_FOR_READERS:
        return b""
    holder = event.data.get("trigger", event.data)
    hashes = [holder.pop(name) for name in _KEY_HASHES if name in holder]
    if event.type == "FlowDeactivated":
        event.data["reason"] = without_cause(event.data["reason"])
    elif event.type == "RunStarted":
        event.data.pop("steps", None)
    elif not hashes and b'"error"' not in document:
        return document
    _withhold_errors(event.data)
    return msgspec.json.encode(event)


def _withhold_errors(value: object) -> None:
    """Replaces error texts at any depth, since outcomes, stops and alarms all nest one."""
    if isinstance(value, dict):
        if "error" in value:
            value["error"] = WITHHELD
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        _withhold_errors(inner)
