"""Defines the events that record a person's acts, and those that cancel and erase."""

from datetime import datetime

from tidegate.model.events.event import Event
from tidegate.model.events.runs import (
    Outcome,
)
from tidegate.project.definitions import Record


class CancelRequested(Event, frozen=True):
    run_id: str
    # If set, only this trigger's cycle is cancelled, and only while it is in progress.
    trigger_id: str | None = None


class Acted(Event, frozen=True):
    """Says what a person has done. An act on very many triggers takes several of these."""

    by: str
    action: str
    acted_at: datetime
    flow: str | None = None
    # This names what else it was done to, such as a run or the definitions that have changed.
    target: str | None = None
    trigger_ids: list[str] = []


class Erased(Record, frozen=True):
    """Keeps the facts of a trigger's arrival, or of one of its wakes, for its status."""

    queue: str
    kind: str
    webhook: str | None
    facts: Outcome


class SharedCycle(Record, frozen=True):
    """Names a batch by its first member, which has the log, result and journal of them all."""

    flow_id: str
    run_id: str
    trigger_id: str
    seq: int


class TriggersErased(Event, frozen=True):
    """Hides these finished triggers' content at once, and has the queue service remove it."""

    triggers: list[Erased]
    batches: list[SharedCycle]


class ErasureProgressed(Event, frozen=True):
    """Guards what is stored again in an erasure, so that no outdated copy follows a later one."""

    # All is removed that the TriggersErased up to this sequence name.
    done: int
