"""Tells how far a flow's outbox has been relayed to its topics."""

import zlib
from typing import NamedTuple

from tidegate.model import subjects
from tidegate.model.events import EventsEmitted, EventsStaged, OutboxRelayed
from tidegate.store import streams
from tidegate.store.log import Log


class Position(NamedTuple):
    # The next OutboxRelayed must expect this sequence.
    guard: int = 0
    # The outbox has been relayed up to this sequence, and `skip` events of the next entry too.
    after: int = 0
    skip: int = 0

    @classmethod
    def of(cls, guard: int, relayed: OutboxRelayed) -> "Position":
        if relayed.whole:
            return cls(guard, relayed.seq)
        return cls(guard, relayed.seq - 1, relayed.count)


async def position(log: Log, flow_id: str) -> Position:
    if (last := await log.last(streams.TRIGGERS, subjects.relayed(flow_id))) is None:
        return Position()
    relayed = last.expect(OutboxRelayed)
    entry = await log.at(streams.RUNS, relayed.seq)
    if entry and zlib.crc32(entry.data) == relayed.checksum:
        return Position.of(last.seq, relayed)
    # The entry is purged, or a restored run stream ends before it and gives its sequence out again.
    before = await log.last_before(streams.RUNS, relayed.relayed_at)
    return Position(last.seq, min(relayed.seq, before))


async def topics_awaited(log: Log) -> set[str]:
    """Names the topics of the events that have been committed, and have yet to be relayed."""
    found = set[str]()
    for subject in await log.counts(streams.RUNS, subjects.outbox("*")):
        at = await position(log, subjects.queue_owner(subject))
        async for entry in log.read_all(streams.RUNS, subject, at.after):
            for emission in entry.expect(EventsEmitted).emissions:
                found.update(event.topic for event in emission.events)
                for seq in emission.staged:
                    if part := await log.at(streams.RUNS, seq):
                        found.update(event.topic for event in part.expect(EventsStaged).events)
    return found
