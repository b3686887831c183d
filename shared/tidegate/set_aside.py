"""Delayed and parked triggers. Each has a subject, and is held while it is that subject's last."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime

from msgspec.structs import replace

from tidegate import streams, stretches, subjects
from tidegate.answers import Conflict
from tidegate.catalog import Catalog
from tidegate.events import ParkingEnded, TriggerParked, TriggerReceived
from tidegate.log import Entry, Log
from tidegate.statuses import Status


async def delayed(log: Log, catalog: Catalog) -> AsyncIterator[Entry]:
    async for entry in _lone(log, streams.TRIGGERS, subjects.ALL_DELAYED):
        if isinstance(entry.decode(), TriggerReceived) and still_wanted(catalog, entry):
            yield entry


def still_wanted(catalog: Catalog, delayed: Entry) -> bool:
    flow_id = subjects.queue_owner(delayed.subject)
    kept = catalog.kept(subjects.delayed(flow_id), flow_id)
    return flow_id in catalog.flows_by_id and stretches.cover(kept, delayed.seq)


async def parked(log: Log, catalog: Catalog) -> AsyncIterator[Entry]:
    for subject in await log.counts(streams.RUNS, subjects.ALL_PARKED):
        if subjects.queue_owner(subject) in catalog.flows_by_id:
            entry = await log.last(streams.RUNS, subject)
            if entry and isinstance(entry.decode(), TriggerParked):
                yield entry


async def parked_copy(log: Log, flow_id: str, trigger_id: str) -> tuple[int, TriggerParked] | None:
    entry = await log.last(streams.RUNS, f"{subjects.parked(flow_id)}.{trigger_id}")
    event = entry and entry.decode()
    return (entry.seq, event) if entry and isinstance(event, TriggerParked) else None


async def end_parking(log: Log, flow_id: str, trigger_id: str, status: Status, reason: str) -> None:
    while found := await parked_copy(log, flow_id, trigger_id):
        seq, parked = found
        now = datetime.now(UTC)
        outcome = replace(
            parked.outcome, status=status, reason=reason, parked=False, finished_at=now
        )
        ended = ParkingEnded(parked.flow, flow_id, parked.queue, parked.trigger.webhook, outcome)
        try:
            await log.append(f"{subjects.parked(flow_id)}.{trigger_id}", ended, after=seq)
        except Conflict:
            continue


async def _lone(log: Log, stream: str, pattern: str) -> AsyncIterator[Entry]:
    for subject, count in (await log.counts(stream, pattern)).items():
        if count == 1 and (entry := await log.last(stream, subject)):
            yield entry
