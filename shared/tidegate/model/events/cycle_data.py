"""Defines the events that keep private data out of run events: journals, states and output."""

from datetime import datetime
from typing import Literal

from tidegate.model.events.event import Event, Journal
from tidegate.project.definitions import Record

Level = Literal["INFO", "WARNING", "ERROR"]


class StepsJournalled(Event, frozen=True):
    """Adds to the journals of these triggers of one queue, by their sequences."""

    queue: str
    journals: dict[int, Journal]


class StatesSaved(Event, frozen=True):
    """Holds keys' `ctx.state`, in one batch with their lane's event. An empty one is removed."""

    flow_id: str
    states: dict[str, bytes]


class StatesRestated(Event, frozen=True):
    """Repeats states as they were at the sequence `as_of`, so that the log up to there can go."""

    as_of: int
    states: dict[str, bytes]
    # With this one, all of the flow's states have been repeated.
    is_last: bool = False


# An erased line has this in place of its trigger's sequence, and keeps the others' numbers.
ERASED_LINE = -1


class Line(Record, frozen=True):
    time: datetime
    level: Level
    message: str
    seq: int
    step: int | None = None


class OutputLogged(Event, frozen=True):
    """Holds what steps print. It has its own subject, so readers of run events can skip it."""

    run_id: str
    flow: str
    # This numbers the first line within its run, which makes a repeated append harmless.
    first: int
    lines: list[Line]


class ResultsStored(Event, frozen=True):
    """Holds the flow's `result`, as JSON, for some of a run's triggers, by their sequences."""

    run_id: str
    flow: str
    results: dict[int, str]
