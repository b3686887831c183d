"""Makes guarded appends to a lane, and takes one over. Whoever appended last fences others off."""

from collections.abc import Callable

import structlog

from tidegate.model import subjects
from tidegate.model.events import (
    CancelRequested,
    Event,
    EventsEmitted,
    RunStarted,
    StatesSaved,
    TriggerParked,
    TriggerPaused,
)
from tidegate.store import journals, lanes, streams
from tidegate.store.errors import Conflict, Unavailable
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_runner.engine import takeover
from tidegate_runner.engine.engine import Engine
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.orders import Append
from tidegate_runner.engine.runs import Cause
from tidegate_runner.lanes.quota import Quota
from tidegate_runner.lanes.reader import Reader
from tidegate_runner.lanes.surroundings import Surroundings

logger = structlog.get_logger()


async def append(log: Log, quota: Quota, after: int, order: Append) -> int | None:
    """Tries until the events are stored, and returns the last sequence.

    Raises Conflict if another append came first. Returns None if the plan allows no further run.
    """
    events, tries = order.events, 0
    beside = [
        (_subject_of(one), one, None) for one in (*order.copies, *order.emitted, *order.saved)
    ]

    async def store(*also: tuple[str, Event, int | None]) -> int:
        return await lanes.append(log, after, events, *beside, *also)

    async def attempt() -> int | None:
        nonlocal tries
        tries += 1
        if tries > 1 and (stored := await _earlier_try(log, after, order)):
            return stored
        try:
            if order.plan and isinstance(started := events[0], RunStarted):
                return await quota.count(order.plan, order.zone, started, store)
            return await store()
        except Conflict:
            # At a first try, even an equal event is another runner's.
            if (stored := await _earlier_try(log, after, order)) and tries == 1:
                raise
            if stored:
                return stored
        if order.plan and tries == 1:
            # Another runner has counted a run meanwhile.
            return await attempt()
        # A cluster also reports a conflict while an append is still being replicated.
        raise Unavailable("an earlier append is still being replicated")

    return await persist("record a run", attempt, holds_triggers=True)


def _subject_of(copy: TriggerParked | TriggerPaused | EventsEmitted | StatesSaved) -> str:
    if isinstance(copy, StatesSaved):
        return subjects.states(copy.flow_id, "saved")
    if isinstance(copy, EventsEmitted):
        return subjects.outbox(copy.flow_id)
    if isinstance(copy, TriggerPaused):
        return subjects.PAUSED
    return f"{subjects.parked(copy.flow_id)}.{copy.outcome.id}"


async def _earlier_try(log: Log, after: int, order: Append) -> int | None:
    """An append that timed out may have been stored. Raises Conflict if another one was."""
    first = order.events[0]
    if (entry := await log.next(streams.RUNS, first.lane.subject, after)) is None:
        last = await log.last(streams.RUNS, first.lane.subject)
        if (last.seq if last else 0) < after:
            raise Conflict("the lane's last event has been purged")
        return None
    event = entry.decode()
    if event != first or any(
        [await _event_at(log, entry.seq + n) != e for n, e in enumerate(order.events) if n]
    ):
        raise Conflict("another append came first")
    return entry.seq + len(order.events) - 1


async def _event_at(log: Log, seq: int) -> object:
    entry = await log.at(streams.RUNS, seq)
    return entry and entry.decode()


async def take_over(
    around: Surroundings, engine: Engine, reader: Reader, now: Callable[[], Moment]
) -> None:
    """Has the engine end the runs that are open. Their cycles in progress run again."""
    log, ledger = around.log, engine.recorder.ledger
    runs = [events async for events in lanes.open_runs(log, ledger)]
    noted = {}
    if runs:
        began = min(seqs[0] for seqs in ledger.runs.values())
        noted = await journals.in_progress(log, ledger.lane, began, ledger.next_test())
    for read in takeover.reads(engine, runs, now(), noted):
        await reader.carry_out(read)
    abandoned = []
    for events in runs:
        run_id, found = events[0].run_id, await reader.fetch(events[-1].running)
        requests = log.read_all(streams.RUNS, subjects.cancel(run_id), ledger.runs[run_id][0])
        cancelled = {entry.expect(CancelRequested).trigger_id async for entry in requests}
        triggers = {seq: trigger for seq, trigger in found.items() if trigger}
        abandoned.append(takeover.Abandoned(events, triggers, cancelled))
        logger.warning("run_taken_over", flow=ledger.lane.flow, run=run_id)
    # A runner that finds its own runs open has only lost track of them.
    mine = ledger.head.owner == around.presence.id
    cause = Cause.LEASE_LOST if mine else Cause.RUNNER_DIED
    for queue, seq in takeover.adopt(engine, abandoned, cause, now(), noted):
        around.journals.keep(ledger.lane, queue, seq, noted[queue, seq])
