"""Loads a lane from the last event on its subject."""

from typing import NamedTuple

from tidegate import streams
from tidegate.events import LaneState, RunEvent, RunFinished
from tidegate.log import Log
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
