"""One consistent view of the tables and the catalog, with what all queries need from both."""

import sqlite3
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from tidegate.catalog import Catalog
from tidegate.events import AppliedFlow, LaneState
from tidegate.spans import END

_state = msgspec.json.Decoder(LaneState)


class LaneRow(NamedTuple):
    state: LaneState = LaneState()
    run_id: str | None = None
    queue: str | None = None
    current: int | None = None


class Span(NamedTuple):
    """The triggers of a queue with `after < seq <= until`."""

    queue: str
    after: int
    until: int = END


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


class Snapshot:
    def __init__(self, db: sqlite3.Connection, catalog: Catalog) -> None:
        self.db = db
        self.catalog = catalog
        self._lanes: dict[str, dict[int, LaneRow]] = {}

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

    def waiting(self, flow: AppliedFlow) -> list[Span]:
        """What the flow has yet to deal with, less the cycles in progress."""
        found = []
        for lane in self.catalog.lanes(flow):
            for queue in self.catalog.queues(flow, lane):
                found += self.waiting_in(flow, lane.number, queue)
        return found

    def waiting_in(self, flow: AppliedFlow, lane: int, queue: str) -> list[Span]:
        row = self.lanes(flow.id).get(lane, LaneRow())
        running = (row.queue == queue and row.current) or 0
        left = self.catalog.waiting(flow, row.state, queue)
        return [Span(queue, max(after, running), until) for after, until in left if until > running]

    def rows(self, span: Span) -> int:
        """Slower than `count`, but right where triggers have been replaced or purged."""
        return int(
            self.db.execute(
                "SELECT count(*) FROM queues JOIN triggers ON queue = queues.id"
                " WHERE subject = ? AND seq > ? AND seq <= ?",
                span,
            ).fetchone()[0]
        )

    def count(self, span: Span) -> int:
        if span.until != END:
            return self.count(Span(span.queue, span.after)) - self.count(
                Span(span.queue, span.until)
            )
        row = self.db.execute(
            "SELECT total - ordinal + 1 FROM queues JOIN triggers ON queue = queues.id"
            " WHERE subject = ? AND seq > ? AND ordinal IS NOT NULL ORDER BY seq LIMIT 1",
            (span.queue, span.after),
        ).fetchone()
        return int(row[0]) if row else 0
