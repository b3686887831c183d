"""Defines the events that begin and end a pause."""

from datetime import datetime

from tidegate.model.events.event import Event
from tidegate.model.events.runs import (
    Outcome,
)
from tidegate.model.events.triggers import (
    TriggerReceived,
)
from tidegate.project.definitions import Record


class Awaited(Record, frozen=True):
    """Stands for the first delivery with this key past the sequence `after`, or since `since`."""

    webhook_id: str
    key: str
    after: int
    since: datetime | None = None


class TriggerPaused(Event, frozen=True):
    """This is stored in one batch with its outcome. It holds the trigger as it will be woken."""

    flow: str
    flow_id: str
    queue: str
    outcome: Outcome
    trigger: TriggerReceived
    awaited: Awaited | None = None
    # This is true if the event was only stored again, so that older events can be purged.
    restated: bool = False


class PausesSettled(Event, frozen=True):
    """This is stored in one guarded batch with the woken triggers, so each pause ends once."""

    # A pause is known by its flow's id, and by the sequence that its trigger had when it paused.
    pauses: dict[str, list[int]]
    settled_at: datetime
    # With this, the triggers were dropped and not woken. They are then all of one flow.
    reason: str | None = None


class PausesEnded(Event, frozen=True):
    """Repeats the PausesSettled at `settled`, so that this stream alone says which are open."""

    settled: int
    pauses: dict[str, list[int]] = {}
    settled_at: datetime | None = None
    reason: str | None = None
