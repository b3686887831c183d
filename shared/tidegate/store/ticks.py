"""Reads how far a flow's ticks have got, and records those that its last schedule has missed."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

from tidegate.basics.ids import new_id
from tidegate.model import outcomes, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow, RunDue, TickSkipped
from tidegate.project.schedules.timetable import MAX_COUNTED
from tidegate.store import streams
from tidegate.store.errors import again_on_conflict
from tidegate.store.log import Log


@dataclass(slots=True)
class LastTick:
    """Holds what the last event on a flow's tick subject says."""

    seq: int = 0
    cursor: datetime | None = None
    # This is the sequence of the last RunDue, or 0 once its run is known to have started.
    unstarted: int = 0


async def last_tick(log: Log, flow_id: str) -> LastTick:
    entry = await log.last(streams.TRIGGERS, subjects.tick_queue(flow_id))
    if entry and isinstance(event := entry.decode(), RunDue | TickSkipped):
        unstarted = entry.seq if isinstance(event, RunDue) else event.last_due
        return LastTick(entry.seq, event.through or event.due_at, unstarted)
    return LastTick()


@again_on_conflict
async def skip_missed(log: Log, before: Catalog, flow: AppliedFlow, changed_at: datetime) -> None:
    """No scheduler will come to these ticks, since it knows only the schedule in force."""
    table, since = before.timetable(flow), before.ticks_count_from(flow)
    if not (table and since):
        return
    stored = await last_tick(log, flow.id)
    passed = table.passed(max(stored.cursor or since, since), changed_at)
    if missed := await asyncio.to_thread(list, passed):
        through = changed_at if len(missed) == MAX_COUNTED else None
        facts = (missed[-1], outcomes.RESCHEDULED, len(missed), through, stored.unstarted)
        skipped = TickSkipped(new_id(), flow.name, *facts)
        await log.append(subjects.tick_queue(flow.id), skipped, after=stored.seq)
