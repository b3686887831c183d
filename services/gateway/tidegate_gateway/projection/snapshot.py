"""Gives queries one consistent view of the tables and the catalog, with look-ups they share."""

import sqlite3
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

import msgspec

from tidegate.basics import ranges
from tidegate.basics.ranges import END, Range
from tidegate.model.catalog import Catalog, Dropper
from tidegate.model.events import AppliedFlow, LaneState
from tidegate.model.subjects import Lane
from tidegate.store.troubles import Trouble

_state = msgspec.json.Decoder(LaneState)


class LaneRow(NamedTuple):
    state: LaneState = LaneState()
    run_id: str | None = None
    queue: str | None = None
    current: int | None = None


class Part(NamedTuple):
    """The triggers of a queue with `after < seq <= until`."""

    queue: str
    after: int
    until: int = END


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


class WaitingTriggers:
    """The triggers that a flow has yet to take from a queue. Discards split them into ranges."""

    def __init__(self, left: list[Part], count: Callable[[Part], int]) -> None:
        self._left = left
        self._ranges = [(part.after, part.until) for part in left]
        self._count = count
        # This counts the triggers that lie before each range, and is extended on demand.
        self._before = [0]

    def __contains__(self, seq: int) -> bool:
        return ranges.find(self._ranges, seq) is not None

    def ahead_of(self, seq: int) -> int:
        """Counts the triggers that wait before `seq`, which must be one of these triggers."""
        index = ranges.find(self._ranges, seq) or 0
        for part in self._left[len(self._before) - 1 : index]:
            self._before.append(self._before[-1] + self._count(part))
        return self._before[index] + self._count(self._left[index]._replace(until=seq - 1))


class Snapshot:
    def __init__(
        self, db: sqlite3.Connection, catalog: Catalog, troubles: Callable[[], list[Trouble]] = list
    ) -> None:
        self.db = db
        self._troubles = troubles
        self.catalog = catalog
        self._lanes: dict[str, dict[int, LaneRow]] = {}
        self._backlogs: dict[tuple[str, str], WaitingTriggers] = {}

    @cached_property
    def _holding(self) -> list[Trouble]:
        return [trouble for trouble in self._troubles() if trouble.holds_triggers]

    def trouble(self, queue: str, lane: Lane) -> Trouble | None:
        """Returns the trouble, if any, that keeps Tidegate itself from working on this queue."""
        return next((t for t in self._holding if t.subject in (None, queue, lane.subject)), None)

    def lanes(self, flow_id: str) -> dict[int, LaneRow]:
        if flow_id not in self._lanes:
            rows = self.db.execute(
                "SELECT number, state, run_id, queue, current FROM lanes WHERE flow_id = ?",
                (flow_id,),
            )
            self._lanes[flow_id] = {r[0]: LaneRow(_state.decode(r[1]), *r[2:]) for r in rows}
        return self._lanes[flow_id]

    def why_inactive(self, flow: AppliedFlow) -> str | None:
        states = (lane.state for lane in self.lanes(flow.id).values())
        return self.catalog.why_inactive(flow, *states)

    def waiting(self, flow: AppliedFlow) -> list[Part]:
        """Returns the triggers that the flow has yet to take, without those in progress."""
        found = []
        for lane in self.catalog.lanes(flow):
            for queue in self.catalog.queues(flow, lane):
                found += self.waiting_in(flow, lane.number, queue)
        return found

    def waiting_in(self, flow: AppliedFlow, lane: int, queue: str) -> list[Part]:
        row = self.lanes(flow.id).get(lane, LaneRow())
        running = (row.queue == queue and row.current) or 0
        left = self.catalog.waiting(flow, row.state, queue)
        return [Part(queue, max(after, running), until) for after, until in left if until > running]

    def backlog(self, flow: AppliedFlow, lane: int, queue: str) -> WaitingTriggers:
        if (flow.id, queue) not in self._backlogs:
            left = self.waiting_in(flow, lane, queue)
            self._backlogs[flow.id, queue] = WaitingTriggers(left, self.count)
        return self._backlogs[flow.id, queue]

    def discarded_for(self, queue: str, seq: int) -> list[Dropper]:
        dropped = self.catalog.dropped.get(queue, {}).items()
        return [who for who, merged in dropped if ranges.cover(merged, seq)]

    def untouched(self, flow_id: str, queue: str, within: list[Range]) -> int:
        """Counts the triggers in these ranges that the flow has neither finished nor running."""
        query = (
            "SELECT count(*) FROM json_each(:within) CROSS JOIN triggers"
            " WHERE queue = (SELECT id FROM queues WHERE subject = :queue)"
            " AND seq > json_extract(value, '$[0]') AND seq <= json_extract(value, '$[1]')"
            " AND NOT EXISTS (SELECT 1 FROM lanes WHERE flow_id = :flow AND current = triggers.seq)"
            " AND NOT EXISTS (SELECT 1 FROM cycles CROSS JOIN runs ON run = runs.seq"
            " WHERE cycles.seq = triggers.seq AND flow_id = :flow AND cycles.status != 'QUEUED')"
        )
        values = {"within": msgspec.json.encode(within).decode(), "queue": queue, "flow": flow_id}
        return int(self.db.execute(query, values).fetchone()[0])

    def count(self, part: Part) -> int:
        later = 0 if part.until == END else self._count_after(part.queue, part.until)
        return self._count_after(part.queue, part.after) - later

    def _count_after(self, queue: str, seq: int) -> int:
        row = self.db.execute(
            "SELECT total - ordinal + 1 FROM queues JOIN triggers ON queue = queues.id"
            " WHERE subject = ? AND seq > ? AND ordinal IS NOT NULL ORDER BY seq LIMIT 1",
            (queue, seq),
        ).fetchone()
        return int(row[0]) if row else 0
