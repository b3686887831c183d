"""Finds the events that cycles have emitted, and that the queue service has yet to relay."""

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from tidegate.basics import wall_clock
from tidegate.basics.units import MIB
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import EventsEmitted, EventsStaged
from tidegate.store import outbox, streams
from tidegate.store.errors import CannotRead
from tidegate.store.log import Log

# Counting means reading, and an outbox has no size limit.
_MOST_BYTES = 8 * MIB


class Waiting(NamedTuple):
    events: int = 0
    oldest_seconds: float = 0
    # If this is false, counting stopped early and more may wait.
    is_exact: bool = True


async def of_all(log: Log, catalog: Catalog) -> dict[str, Waiting]:
    found = dict.fromkeys(catalog.flows, Waiting())
    for subject in await log.counts(streams.RUNS, subjects.outbox("*")):
        if flow := catalog.flows_by_id.get(subjects.queue_owner(subject)):
            # The queue service reports a damaged outbox.
            with contextlib.suppress(CannotRead):
                found[flow.name] = await _of(log, flow.id)
    return found


async def _of(log: Log, flow_id: str) -> Waiting:
    at = await outbox.position(log, flow_id)
    first = await log.next(streams.RUNS, subjects.outbox(flow_id), at.after)
    if not (first and (stored := await log.with_headers(streams.RUNS, first.seq))):
        return Waiting()
    age = max((wall_clock.now() - stored.time).total_seconds(), 0)
    events, read = -at.skip, 0
    async for count, size in _parts(log, flow_id, at.after):
        if read >= _MOST_BYTES:
            return Waiting(max(events, 1), age, is_exact=False)
        events, read = events + count, read + size
    return Waiting(max(events, 0), age)


async def _parts(log: Log, flow_id: str, after: int) -> AsyncIterator[tuple[int, int]]:
    """Yields the number of events and of bytes in each message."""
    async for entry in log.read_all(streams.RUNS, subjects.outbox(flow_id), after):
        emissions = entry.expect(EventsEmitted).emissions
        yield sum(len(emission.events) for emission in emissions), len(entry.data)
        for seq in (seq for emission in emissions for seq in emission.staged):
            if part := await log.at(streams.RUNS, seq):
                yield len(part.expect(EventsStaged).events), len(part.data)
