"""Loads a lane from the last event on its subject, and finds what waits for it."""

import asyncio
from collections.abc import Iterable
from typing import NamedTuple

from tidegate import streams
from tidegate.catalog import place
from tidegate.events import AppliedFlow, LaneState, RunEvent, RunFinished
from tidegate.log import Entry, Log
from tidegate.subjects import Lane


class Head(NamedTuple):
    """A lane's last event, and the sequence that the next append must expect."""

    seq: int = 0
    event: RunEvent | None = None

    @property
    def state(self) -> LaneState:
        return self.event.state if self.event else LaneState()

    @property
    def open_run(self) -> RunEvent | None:
        return None if isinstance(self.event, RunFinished) else self.event


async def load(log: Log, lane: Lane) -> Head:
    entry = await log.last(streams.RUNS, lane.subject)
    return Head(entry.seq, entry.expect(RunEvent)) if entry else Head()


async def first_waiting(
    log: Log, flow: AppliedFlow, state: LaneState, queues: Iterable[str]
) -> Entry | None:
    """The oldest trigger past the flow's places. One in progress is still among them."""
    reads = (log.next(streams.TRIGGERS, queue, place(flow, state, queue)) for queue in queues)
    return min(filter(None, await asyncio.gather(*reads)), default=None)
