"""Defines the events that say what the log no longer has, by retention or by damage."""

from datetime import datetime

from tidegate.model.events.event import Event, Places
from tidegate.model.events.runs import (
    Outcome,
)
from tidegate.project.definitions import Record


class TriggersWrittenOff(Event, frozen=True):
    """Keeps the status of triggers that never had an outcome, before it could be lost."""

    queue: str
    kind: str
    webhook: str | None
    triggers: list[Outcome]
    # The flow for which they were discarded, once the catalog is about to forget that.
    flow: str | None = None
    flow_id: str | None = None


class PayloadsExpired(Event, frozen=True):
    """In each of these queues, the triggers up to that sequence are purged."""

    queues: Places
    # These lie behind a trigger that still waits, and are purged one by one.
    triggers: list[int] = []


class HistoryExpired(Event, frozen=True):
    """The run stream is purged up to this sequence."""

    until: int


class LostTrigger(Record, frozen=True):
    id: str
    received_at: datetime
    webhook: str | None = None


class LogDamaged(Event, frozen=True):
    """The broker has lost events that it had acknowledged. `triggers` had yet to run."""

    stream: str
    count: int
    noticed_at: datetime
    triggers: list[LostTrigger] = []


class SequenceFilled(Event, frozen=True):
    """Takes the sequence of an event that the broker has lost, so that no new event gets it."""

    seq: int
