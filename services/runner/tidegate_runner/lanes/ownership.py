"""Makes guarded appends to a lane. Whoever appended last owns it, and others are fenced off."""

from datetime import UTC, datetime

from tidegate.model import subjects
from tidegate.model.events import (
    CancelRequested,
    Event,
    LaneEvent,
    Outcome,
    RunFinished,
    RunProgressed,
    RunStarted,
    TriggerEvent,
)
from tidegate.store import streams
from tidegate.store.errors import Conflict, Unavailable
from tidegate.store.lanes import Head
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_runner.lanes import decisions, run_metrics
from tidegate_runner.lanes.decisions import Cause, Rules, Waiting
from tidegate_runner.protocol import Ended


async def append(
    log: Log, head: Head, event: LaneEvent, *also: tuple[str, Event, int | None]
) -> Head:
    """Tries until the event is stored, or raises Conflict if another one was."""
    subject, tries = event.lane.subject, 0

    async def attempt() -> Head:
        nonlocal tries
        tries += 1
        try:
            if also:
                return Head(await log.append_together(*also, (subject, event, head.seq)), event)
            return Head(await log.append(subject, event, after=head.seq), event)
        except Conflict:
            other_guards = any(guard is not None for _, _, guard in also)
            if tries > 1 and (stored := await _earlier_try(log, head, event, other_guards)):
                return stored
            raise

    appended = await persist("record a run", attempt, holds_triggers=True)
    if isinstance(event, RunFinished):
        run_metrics.note(event)
    return appended


async def _earlier_try(log: Log, head: Head, event: LaneEvent, other_guards: bool) -> Head | None:
    """An append that timed out may have been stored, and then conflicts with itself."""
    entry = await log.next(streams.RUNS, event.lane.subject, head.seq)
    if entry is None and other_guards:
        return None
    if entry is None:
        # A cluster also reports a conflict while the earlier try is still being replicated.
        raise Unavailable("an earlier try is still being replicated")
    return Head(entry.seq, event) if entry.decode() == event else None


async def close_abandoned(log: Log, head: Head, run: RunStarted | RunProgressed) -> Head:
    """Ends a run whose runner is gone. Its cycle in progress stays at the head of the queue."""
    outcomes: list[Outcome] = []
    if isinstance(run, RunProgressed):
        async for entry in log.read_all(streams.RUNS, run.lane.subject, run.opened):
            if entry.seq <= head.seq and isinstance(step := entry.decode(), RunProgressed):
                outcomes += step.triggers
    now, reported = datetime.now(UTC), len(outcomes)
    current = run.current
    if current and (found := await log.at(streams.TRIGGERS, current)):
        waiting = Waiting(current, found.expect(TriggerEvent))
        request = await cancel_request(log, run.run_id)
        if request and request.trigger_id in (None, waiting.trigger.trigger_id):
            began = outcomes[-1].finished_at if outcomes else run.started_at
            ended = Ended(began, now, interrupted=True)
            before = decisions.failure_of(run.state, run.queue, current)
            if outcome := decisions.outcome(waiting, ended, before, Cause.CANCELLED, Rules()):
                outcomes.append(outcome)
    event = decisions.finished(run, outcomes, reported, Cause.RUNNER_DIED, Rules(), now, current)
    return await append(log, head, event)


async def cancel_request(log: Log, run_id: str) -> CancelRequested | None:
    entry = await log.last(streams.RUNS, subjects.cancel(run_id))
    return entry.expect(CancelRequested) if entry else None
