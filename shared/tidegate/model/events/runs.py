"""Defines the outcome of a cycle, and the events of a run."""

from datetime import datetime

from tidegate.basics.statuses import Status
from tidegate.model.events.event import Event
from tidegate.model.events.lanes import (
    LaneEvent,
)
from tidegate.project.definitions import Record


class Pause(Record, frozen=True):
    """Says in which step a trigger has paused, and until when at the latest."""

    step: str
    until: datetime
    # A delivery to this webhook can end the pause earlier.
    webhook: str | None = None


class Outcome(Record, frozen=True, gc=False):
    """Says what one cycle made of its trigger. QUEUED means it waits again; SCHEDULED, a pause."""

    id: str
    status: Status
    seq: int
    received_at: datetime
    size: int
    started_at: datetime
    finished_at: datetime
    attempt: int = 1
    error: str | None = None
    # This says why the trigger was not run, if it was skipped.
    reason: str | None = None
    retry_at: datetime | None = None
    parked: bool = False
    held: bool = False
    content_type: str = ""
    due_at: datetime | None = None
    ticks: int | None = None
    replay_of: str | None = None
    # Each step that the cycle reached has its duration here, in milliseconds.
    steps: list[float] = []
    # The steps with these numbers were taken from the journal, or were passed over.
    recalled: list[int] = []
    passed_over: list[int] = []
    pause: Pause | None = None
    woken_at: datetime | None = None
    caused_by: str | None = None
    # It was in a batch. The first member, which has this id, has the log, the steps and the result.
    batch: str | None = None

    @property
    def is_cycle(self) -> bool:
        """Tells whether this outcome stands for its cycle, as only one of a batch does."""
        return self.batch in (None, self.id)


class TriggersSkipped(LaneEvent, frozen=True, kw_only=True):
    """Moves a flow's place without a run."""

    triggers: list[Outcome]


class RunEvent(LaneEvent, frozen=True, kw_only=True):
    run_id: str
    runner: str
    started_at: datetime
    # When a scheduled flow takes from its webhook, this is the sequence of the tick that let it.
    tick: int | None = None
    # These are the sequences of the triggers whose cycles are in progress: the first, and the rest.
    current: int | None = None
    beside: list[int] = []

    @property
    def running(self) -> list[int]:
        return [self.current, *self.beside] if self.current else []


class RunStarted(RunEvent, frozen=True, kw_only=True):
    steps: list[str] = []


class RunProgressed(RunEvent, frozen=True, kw_only=True):
    # This is the sequence of RunStarted.
    opened: int
    triggers: list[Outcome]


class RunFinished(RunEvent, frozen=True, kw_only=True):
    status: Status
    finished_at: datetime
    triggers: list[Outcome]
    # RunProgressed has already reported this many of `triggers`.
    reported: int = 0
    reason: str | None = None
    # This many further members of batches did not fit here, and are only in RunProgressed.
    omitted: int = 0

    @property
    def error(self) -> str | None:
        """Gives the last failure for good, or else the last one that will be retried."""
        failed = [o for o in self.triggers if o.error and o.is_cycle]
        failed.sort(key=lambda o: not o.retry_at)
        return failed[-1].error if failed else None


class RunCounted(Event, frozen=True):
    """This is stored in one batch with RunStarted. `runs` is the month's total so far."""

    month: str
    runs: int
    run_id: str
