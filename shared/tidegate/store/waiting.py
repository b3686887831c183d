"""Finds the triggers that still wait: in a queue, or delayed on a subject of their own."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from tidegate.basics import ranges
from tidegate.basics.ranges import Range
from tidegate.model import keys, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import (
    AppliedFlow,
    LaneState,
    TriggerEvent,
    TriggerReceived,
)
from tidegate.model.ledger import Ledger
from tidegate.store import streams
from tidegate.store.log import Entry, Log


async def first_waiting(
    log: Log, catalog: Catalog, flow: AppliedFlow, state: LaneState, queues: Iterable[str]
) -> Entry | None:
    """Returns the oldest trigger that the flow has not finished, even if it is in progress."""
    reads = [first_within(log, queue, catalog.waiting(flow, state, queue)) for queue in queues]
    if len(reads) == 1:
        return await reads[0]
    return min(filter(None, await asyncio.gather(*reads)), default=None)


async def first_within(log: Log, queue: str, parts: Iterable[Range]) -> Entry | None:
    entry = None
    for after, until in parts:
        if entry is None or entry.seq <= after:
            entry = await _first(log, queue, after)
        if entry is None or entry.seq <= until:
            return entry
    return None


async def _first(log: Log, queue: str, after: int) -> Entry | None:
    """Returns the next trigger, passing over skipped ticks and events of unknown types."""
    entry = await log.next(streams.TRIGGERS, queue, after)
    if entry is None or _is_trigger(entry):
        return entry
    async for later in log.read_all(streams.TRIGGERS, queue, entry.seq):
        if _is_trigger(later):
            return later
    return None


def _is_trigger(entry: Entry) -> bool:
    """An unreadable event counts as a trigger, so that it is neither passed over nor purged."""
    return isinstance(entry.decode_without_body(), TriggerEvent | Unreadable)


async def with_a_past(
    log: Log, catalog: Catalog, flow: AppliedFlow, ledger: Ledger, queue: str
) -> AsyncIterator[tuple[int, TriggerEvent]]:
    """Yields the triggers that wait for this flow after a pause, or after they were parked."""
    state, table = ledger.head.state, ledger.keys.get(queue, {})
    left, read = catalog.waiting(flow, state, queue), catalog.read(flow, state, queue)
    if not left:
        return
    async for entry in log.read_all(streams.TRIGGERS, queue, left[0][0]):
        event, seq = entry.decode_without_body(), entry.seq
        if not (isinstance(event, TriggerEvent) and event.past and event.is_for(flow.id)):
            continue
        is_unfinished = seq > read or keys.is_unfinished(table, seq, keys.of(event))
        if is_unfinished and ranges.cover(left, seq):
            yield seq, event


async def delayed(log: Log, catalog: Catalog) -> AsyncIterator[Entry]:
    for subject, count in (await log.counts(streams.TRIGGERS, subjects.ALL_DELAYED)).items():
        # A second event on the subject means that the delay has ended.
        entry = await log.last(streams.TRIGGERS, subject) if count == 1 else None
        if entry and isinstance(entry.decode(), TriggerReceived) and still_wanted(catalog, entry):
            yield entry


def still_wanted(catalog: Catalog, delayed: Entry) -> bool:
    flow_id = subjects.queue_owner(delayed.subject)
    kept = catalog.kept(subjects.delayed(flow_id), flow_id)
    return flow_id in catalog.flows_by_id and ranges.cover(kept, delayed.seq)
