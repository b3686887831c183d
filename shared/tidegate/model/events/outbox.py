"""Defines the events that take what a cycle emits to its topics."""

from datetime import datetime

from msgspec import Raw

from tidegate.model.events.event import Event
from tidegate.project.definitions import Record


class Emitted(Record, frozen=True):
    topic: str
    trigger_id: str
    # This is the event's JSON.
    body: Raw
    id: str | None = None


class Emission(Record, frozen=True):
    """Holds what one cycle has emitted: the EventsStaged at these sequences, and then `events`."""

    caused_by: str
    depth: int
    events: list[Emitted]
    staged: list[int] = []
    traceparent: str | None = None


class EventsStaged(Event, frozen=True):
    """Holds a part of a large emission. It counts only once an EventsEmitted names it."""

    events: list[Emitted]


class EventsEmitted(Event, frozen=True):
    """This is stored in one batch with the outcomes of the cycles that emitted them."""

    flow_id: str
    emissions: list[Emission]
    # The catalog of this revision has their topics.
    revision: int


class OutboxRelayed(Event, frozen=True):
    """This is stored in one guarded batch with a flow's events, so each is added exactly once."""

    # Everything before the EventsEmitted at `seq` has been added, and `count` of its own events.
    seq: int
    count: int
    # This is true if that is all of them.
    whole: bool
    # These two show if another event has taken that sequence, as after a restore.
    checksum: int
    relayed_at: datetime
