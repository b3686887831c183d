"""Delayed and parked triggers. Each has a subject, and is held while it is that subject's last."""

from collections.abc import AsyncIterator

from tidegate import spans, streams, subjects
from tidegate.catalog import Catalog
from tidegate.events import TriggerParked, TriggerReceived
from tidegate.log import Entry, Log


async def delayed(log: Log, catalog: Catalog) -> AsyncIterator[Entry]:
    async for entry in _lone(log, streams.TRIGGERS, subjects.ALL_DELAYED):
        if isinstance(entry.decode(), TriggerReceived) and still_wanted(catalog, entry):
            yield entry


def still_wanted(catalog: Catalog, delayed: Entry) -> bool:
    flow_id = subjects.queue_owner(delayed.subject)
    discarded = catalog.discarded(subjects.delayed(flow_id), flow_id)
    return flow_id in catalog.flows_by_id and not spans.cover(discarded, delayed.seq)


async def parked(log: Log, catalog: Catalog) -> AsyncIterator[Entry]:
    for subject in await log.counts(streams.RUNS, subjects.ALL_PARKED):
        if subjects.queue_owner(subject) in catalog.flows_by_id:
            entry = await log.last(streams.RUNS, subject)
            if entry and isinstance(entry.decode(), TriggerParked):
                yield entry


async def _lone(log: Log, stream: str, pattern: str) -> AsyncIterator[Entry]:
    for subject, count in (await log.counts(stream, pattern)).items():
        if count == 1 and (entry := await log.last(stream, subject)):
            yield entry
