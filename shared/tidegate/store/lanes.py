"""Loads a lane's state from the last event on its subject."""

from typing import NamedTuple

from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import LaneEvent, LaneRestated, LaneState, RunProgressed, RunStarted
from tidegate.model.subjects import Lane
from tidegate.store import streams
from tidegate.store.log import Log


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
    if (entry := await log.last(streams.RUNS, lane.subject)) is None:
        return Head()
    if isinstance(event := entry.decode(), LaneEvent):
        return Head(entry.seq, event)
    if isinstance(event, Unreadable):
        # This raises, since an earlier state would run finished triggers again.
        entry.expect(LaneEvent)
    # This release does not know the event's type, but the next append must expect its sequence.
    head = Head(entry.seq)
    async for earlier in log.read_all(streams.RUNS, lane.subject):
        if earlier.seq < entry.seq and isinstance(event := earlier.decode(), LaneEvent):
            head = Head(entry.seq, event)
    return head


def restated(lane: Lane, state: LaneState) -> LaneRestated:
    return LaneRestated(flow=lane.flow, flow_id=lane.flow_id, lane_number=lane.number, state=state)
