"""Finds and ends parked triggers. One is parked until another event follows it on its subject."""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import ParkingEnded, TriggerParked
from tidegate.store import streams
from tidegate.store.errors import again_on_conflict
from tidegate.store.log import Entry, Log


async def parked(log: Log, catalog: Catalog) -> AsyncIterator[Entry]:
    for subject in await log.counts(streams.RUNS, subjects.ALL_PARKED):
        if subjects.queue_owner(subject) in catalog.flows_by_id:
            entry = await log.last(streams.RUNS, subject)
            if entry and isinstance(entry.decode(), TriggerParked):
                yield entry


async def objects(log: Log, catalog: Catalog) -> set[str]:
    """Returns the names of the parked triggers' large bodies."""
    copies = parked(log, catalog)
    return {name async for entry in copies for name in entry.expect(TriggerParked).trigger.objects}


async def parked_copy(log: Log, flow_id: str, trigger_id: str) -> tuple[int, TriggerParked] | None:
    entry = await log.last(streams.RUNS, f"{subjects.parked(flow_id)}.{trigger_id}")
    event = entry and entry.decode()
    return (entry.seq, event) if entry and isinstance(event, TriggerParked) else None


@again_on_conflict
async def end_parking(log: Log, flow_id: str, trigger_id: str, status: Status, reason: str) -> None:
    if found := await parked_copy(log, flow_id, trigger_id):
        seq, parked = found
        changed = {"status": status, "reason": reason, "finished_at": wall_clock.now()}
        outcome = replace(parked.outcome, parked=False, **changed)
        webhook, kind = parked.trigger.webhook, parked.trigger.kind
        ended = ParkingEnded(parked.flow, flow_id, parked.queue, webhook, outcome, kind)
        await log.append(f"{subjects.parked(flow_id)}.{trigger_id}", ended, after=seq)
