"""Loads a lane's last event, its whole ledger or its open runs, and appends to it."""

from collections.abc import AsyncIterator, Sequence

from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import Event, LaneEvent, RunEvent
from tidegate.model.ledger import Head, Ledger
from tidegate.model.subjects import Lane
from tidegate.store import streams
from tidegate.store.errors import CannotRead
from tidegate.store.log import Entry, Log


async def head(log: Log, lane: Lane) -> Head:
    if (entry := await log.last(streams.RUNS, lane.subject)) is None:
        return Head()
    if event := _lane_event(entry):
        return Head(entry.seq, event)
    # This release does not know the event's type, but the next append must expect its sequence.
    found = Head(entry.seq)
    async for earlier in log.read_all(streams.RUNS, lane.subject):
        if earlier.seq < entry.seq and isinstance(known := earlier.decode(), LaneEvent):
            found = Head(entry.seq, known)
    return found


async def ledger(log: Log, lane: Lane, last: Head | None = None) -> Ledger:
    """`last` is the lane's head, if it has just been read."""
    folded, last = Ledger(lane), last or await head(log, lane)
    if last.base is not None:
        async for entry in log.read_all(streams.RUNS, lane.subject, last.base):
            if entry.seq <= last.seq and (event := _lane_event(entry)):
                folded.evolve(entry.seq, event)
            if entry.seq >= last.seq:
                break
        # Once there is a newer snapshot, a purge of history may have taken some of those events.
        purged = (await log.info(streams.RUNS)).state.first_seq > last.base + 1
        if purged and (newer := await head(log, lane)).base != last.base:
            return await ledger(log, lane, newer)
    folded.head = last
    return folded


async def open_runs(log: Log, of: Ledger) -> AsyncIterator[list[RunEvent]]:
    """Yields each open run's events, from its RunStarted on."""
    for seqs in list(of.runs.values()):
        entries = [await log.at(streams.RUNS, seq) for seq in seqs]
        if None in entries:
            advice = "restore a backup; see the docs on a damaged log"
            raise CannotRead(of.lane.subject, seqs[0], "a part of its run is missing", advice)
        yield [entry.expect(RunEvent) for entry in entries if entry]


async def append(
    log: Log, after: int, events: Sequence[LaneEvent], *also: tuple[str, Event, int | None]
) -> int:
    """Stores all or none, if the lane still ends at `after`. Returns the last event's sequence."""
    subject = events[0].lane.subject
    rest = ((subject, event, None) for event in events[1:])
    return await log.append_together(*also, (subject, events[0], after), *rest)


def _lane_event(entry: Entry) -> LaneEvent | None:
    if isinstance(event := entry.decode(), Unreadable):
        # This raises, since a state without that event would run finished triggers again.
        entry.expect(LaneEvent)
    return event if isinstance(event, LaneEvent) else None
