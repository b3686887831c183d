"""Finds the triggers that still wait: in a queue, or delayed on a subject of their own."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from tidegate.basics import ranges
from tidegate.basics.ranges import Range
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import (
    AppliedFlow,
    LaneState,
    TriggerEvent,
    TriggerReceived,
)
from tidegate.store import streams
from tidegate.store.log import Entry, Log


async def first_waiting(
    log: Log, catalog: Catalog, flow: AppliedFlow, state: LaneState, queues: Iterable[str]
) -> Entry | None:
    """The oldest trigger past the flow's places. One in progress is still among them."""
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
    """Passes over skipped ticks, and types that this release does not know."""
    entry = await log.next(streams.TRIGGERS, queue, after)
    if entry is None or _is_trigger(entry):
        return entry
    async for later in log.read_all(streams.TRIGGERS, queue, entry.seq):
        if _is_trigger(later):
            return later
    return None


def _is_trigger(entry: Entry) -> bool:
    """One that cannot be read keeps its place in the order, so it is neither lost nor purged."""
    return isinstance(entry.decode_without_body(), TriggerEvent | Unreadable)


async def delayed(log: Log, catalog: Catalog) -> AsyncIterator[Entry]:
    async for entry in _lone(log, streams.TRIGGERS, subjects.ALL_DELAYED):
        if isinstance(entry.decode(), TriggerReceived) and still_wanted(catalog, entry):
            yield entry


def still_wanted(catalog: Catalog, delayed: Entry) -> bool:
    flow_id = subjects.queue_owner(delayed.subject)
    kept = catalog.kept(subjects.delayed(flow_id), flow_id)
    return flow_id in catalog.flows_by_id and ranges.cover(kept, delayed.seq)


async def _lone(log: Log, stream: str, pattern: str) -> AsyncIterator[Entry]:
    for subject, count in (await log.counts(stream, pattern)).items():
        if count == 1 and (entry := await log.last(stream, subject)):
            yield entry
