"""Defines what the engine asks for. Each order says which of its methods takes the answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tidegate.model.events import (
    Alarm,
    EventsEmitted,
    LaneEvent,
    Outcome,
    StatesSaved,
    TriggerEvent,
    TriggerParked,
    TriggerPaused,
)
from tidegate.project.definitions import Plan
from tidegate_runner.engine.key import Waiting
from tidegate_runner.engine.runs import Cause, Run, Strand


class Read(NamedTuple):
    """`Queues.found` takes the triggers."""

    queue: str
    after: int
    limit: int
    # If this is for triggers that were passed over, the queue has been read up to here before.
    again: int = 0


class Fetch(NamedTuple):
    """`Queues.fetched` takes these triggers."""

    queue: str
    seqs: list[int]


class Borrow(NamedTuple):
    """`lent` says that the run has a worker, and `over_limit` that the plan allows no run."""

    run: Run


class GiveBack(NamedTuple):
    run: Run


class AskPermit(NamedTuple):
    """`permitted` takes the throttle's answer."""

    waiting: Waiting


class Judged(NamedTuple):
    run: Run
    trigger: TriggerEvent
    outcome: Outcome
    # This names the step that failed.
    step: str


@dataclass(eq=False)
class Edit:
    """Stands for an operator's change to a key's state."""

    key: str
    state: bytes


class Append(NamedTuple):
    """`stored` says that all of it is in the log, and `refused` that the plan allows no run."""

    events: list[LaneEvent]
    # These triggers leave their queue, and are kept whole on other subjects.
    copies: Sequence[TriggerParked | TriggerPaused] = ()
    emitted: Sequence[EventsEmitted] = ()
    saved: Sequence[StatesSaved] = ()
    # These changes by operators are among the saved states.
    edits: Sequence[Edit] = ()
    # The run that starts is counted against this plan, in the same batch.
    plan: Plan | None = None
    zone: str = "UTC"
    # These are the outcomes for which a sender or a trace waits.
    judged: Sequence[Judged] = ()


class Start(NamedTuple):
    """`report` takes what becomes of each strand."""

    run: Run
    strands: list[Strand]


class Halt(NamedTuple):
    """The strand must start no further cycle."""

    strand: Strand


class Interrupt(NamedTuple):
    strand: Strand
    cause: Cause


class Confirm(NamedTuple):
    """This many of the strand's outcomes are in the log."""

    strand: Strand
    cycles: int


class Raise(NamedTuple):
    """`Recorder.raised` takes those alarms for which `on_failure` has been started."""

    alarms: list[Alarm]


Order = (
    Read
    | Fetch
    | Borrow
    | GiveBack
    | AskPermit
    | Append
    | Start
    | Halt
    | Interrupt
    | Confirm
    | Raise
)
