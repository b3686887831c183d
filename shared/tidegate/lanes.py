"""Loads a lane from the last event on its subject, and finds what waits for it."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from tidegate import streams
from tidegate.catalog import Catalog
from tidegate.cloudevents import Unreadable
from tidegate.events import (
    AppliedFlow,
    LaneEvent,
    LaneRestated,
    LaneState,
    RunProgressed,
    RunStarted,
    TriggerEvent,
)
from tidegate.log import Entry, Log
from tidegate.stretches import Stretch
from tidegate.subjects import Lane


class Head(NamedTuple):
    """A lane's last event, and the sequence that the next append must expect."""

    seq: int = 0
    event: LaneEvent | None = None

    @property
    def state(self) -> LaneState:
        return self.event.state if self.event else LaneState()

    @property
    def open_run(self) -> RunStarted | RunProgressed | None:
        return self.event if isinstance(self.event, RunStarted | RunProgressed) else None


async def load(log: Log, lane: Lane) -> Head:
    entry = await log.last(streams.RUNS, lane.subject)
    if entry is None:
        return Head()
    if isinstance(event := entry.decode(), LaneEvent):
        return Head(entry.seq, event)
    if isinstance(event, Unreadable):
        # This raises, since an earlier state would run finished triggers again.
        entry.expect(LaneEvent)
    # A type that this release does not know. The next append must still expect it.
    head = Head(entry.seq)
    async for earlier in log.read_all(streams.RUNS, lane.subject):
        if earlier.seq < entry.seq and isinstance(event := earlier.decode(), LaneEvent):
            head = Head(entry.seq, event)
    return head


def restated(lane: Lane, state: LaneState) -> LaneRestated:
    return LaneRestated(flow=lane.flow, flow_id=lane.flow_id, lane_number=lane.number, state=state)


async def first_waiting(
    log: Log, catalog: Catalog, flow: AppliedFlow, state: LaneState, queues: Iterable[str]
) -> Entry | None:
    """The oldest trigger past the flow's places. One in progress is still among them."""
    reads = [first_within(log, queue, catalog.waiting(flow, state, queue)) for queue in queues]
    if len(reads) == 1:
        return await reads[0]
    return min(filter(None, await asyncio.gather(*reads)), default=None)


async def first_within(log: Log, queue: str, stretches: Iterable[Stretch]) -> Entry | None:
    entry = None
    for after, until in stretches:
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
