"""Holds what the engine knows of a run and of its strands."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import NamedTuple

from tidegate.basics.statuses import Status, worst
from tidegate.model.events import Outcome, ParkedBatch, RunStarted, TriggerEvent
from tidegate_runner.engine.key import Key, Taken, Waiting
from tidegate_runner.engine.terms import Terms
from tidegate_runner.protocol import StateBy

MAX_CYCLES = 100
# A run takes no further batch once its batches have had this many triggers.
MOST_MEMBERS = 1000
# A run also takes the triggers that arrive within this time of its start.
OPEN_SECONDS = 0.05
_OPEN = timedelta(seconds=OPEN_SECONDS)


class Cause(Enum):
    """A cause says why a cycle was cut off."""

    CANCELLED = "cancelled by an operator"
    OVERTIME = "killed for running past max_runtime"
    SHUTDOWN = "the runner shut down"
    LEASE_LOST = "the runner lost contact with the broker"
    RUNNER_DIED = "the runner died"
    WORKER_DIED = "its worker died"

    @property
    def is_ours(self) -> bool:
        """Tidegate's own trouble uses up no attempt."""
        return self not in (Cause.CANCELLED, Cause.OVERTIME)


class Phase(Enum):
    WANTED = auto()
    # It has a worker, and its RunStarted is not stored yet.
    LENT = auto()
    OPEN = auto()


class Manner(NamedTuple):
    """Says how a run's cycles share a worker. One trigger's manner keeps others out of its run."""

    queue: str
    # Several cycles may be in progress in the worker.
    shared: bool
    # If set, the run has a worker of its own for this many cycles, which have been in crashes.
    suspects: int = 0
    # The runner does nothing else meanwhile.
    alone: bool = False


@dataclass(eq=False, slots=True)
class Strand:
    """Stands for triggers that a worker runs one after the other, until one of them fails."""

    run: "Run"
    taken: list[Taken]
    # If it has a batch, that is its only cycle, and the first of these is the one in `taken`.
    batch: list[Waiting] = field(default_factory=list)
    # The batch has ended like this, and so many of its members have been given their outcome.
    verdict: Outcome | None = None
    noted: int = 0
    parked: ParkedBatch | None = None
    # This many of `taken` have an outcome.
    ended: int = 0
    failed: bool = False
    # The log names its cycle in progress.
    announced: bool = False
    # It was sent to the worker, and its cycle in progress began, at this time.
    began: float | None = None
    halted_at: float | None = None
    # It is to be interrupted for this cause, if it is at this sequence, or at any for None.
    doom: tuple[Cause, int | None] | None = None
    cause: Cause | None = None

    @property
    def current(self) -> Taken | None:
        return None if self.failed or self.ended == len(self.taken) else self.taken[self.ended]

    @property
    def in_cycle(self) -> Sequence[Taken | Waiting]:
        """Gives the triggers of the cycle in progress."""
        if (current := self.current) is None:
            return ()
        return self.batch[self.noted :] if self.batch else [current]

    @property
    def inherited(self) -> list[int]:
        """Gives the sequences of a parked batch's journal, if this batch is its whole replay."""
        if not self.batch:
            return []
        if (failure := self.taken[0].key.failure) and failure.last:
            return failure.inherited
        parked = self.batch[0].trigger.parked_batch
        if parked is None or parked.count != len(self.batch):
            return []
        return parked.journals if all(m.trigger.parked_batch == parked for m in self.batch) else []

    def is_meant_by(self, cancelled: Iterable[str | None]) -> bool:
        """A cancel names any trigger of the cycle in progress, or None for the whole run."""
        return not {None, *(one.trigger.trigger_id for one in self.in_cycle)}.isdisjoint(cancelled)

    @property
    def size(self) -> int:
        return sum(one.trigger.size for one in self.batch or self.taken[:1])


@dataclass(eq=False)
class Run:
    id: str
    terms: Terms
    manner: Manner
    # This trigger starts the run. It is the tick, if a scheduled flow takes from its webhook.
    # A run of deliveries needs none, and may be opened before any has been read.
    trigger: TriggerEvent | None
    tick: Key | None
    room: int
    counted: bool
    started_at: datetime
    phase: Phase = Phase.WANTED
    # It waits for further triggers until this time on the monotonic clock.
    lingers_until: float = 0
    started: RunStarted | None = None
    opened: int = 0
    strands: dict[Strand, None] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    reported: int = 0
    members: int = 0
    cause: Cause | None = None
    closed: bool = False
    # It was closed before it had taken all that it could.
    cut_short: bool = False
    # A failure has put a trigger back without a retry, which counts toward stopping the flow.
    failed: bool = False
    over_limit: bool = False

    @property
    def state_by(self) -> StateBy:
        if self.manner.queue != self.terms.fed:
            return "flow"
        return "key" if self.terms.keyed else "nothing" if self.terms.shared else "flow"

    def fits(self, trigger: TriggerEvent) -> bool:
        return (trigger.woken_at or trigger.received_at) <= self.started_at + _OPEN

    @property
    def is_over(self) -> bool:
        return self.closed and not self.strands

    @property
    def running(self) -> list[int]:
        return sorted(one.seq for strand in self.strands for one in strand.in_cycle)

    @property
    def actual_runtime(self) -> datetime:
        return (self.trigger and self.trigger.actual_runtime) or self.started_at

    @property
    def status(self) -> Status:
        # An attempt that will be retried has not failed yet, and a cycle that pauses has committed.
        statuses = [
            (Status.WARNING if o.retry_at else Status.ERROR) if o.error else o.status
            for o in self.outcomes
            if not o.pause
        ]
        statuses += [Status.SUCCESS] * (len(statuses) < len(self.outcomes))
        if self.cause or not statuses:
            statuses.append(Status.ERROR if self.cause is Cause.OVERTIME else Status.CANCELLED)
        return worst(statuses)

    @property
    def reason(self) -> str | None:
        if self.cause:
            return self.cause.value
        retry_at = min(filter(None, (o.retry_at for o in self.outcomes)), default=None)
        if retry_at and self.status is not Status.ERROR:
            return f"to be retried at {retry_at.isoformat(timespec='seconds')}"
        return self.outcomes[-1].reason if self.over_limit and self.outcomes else None
