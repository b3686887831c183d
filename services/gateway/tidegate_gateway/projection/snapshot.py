"""Gives queries one consistent view of the tables and the catalog, with look-ups they share."""

import sqlite3
from collections.abc import Callable, Collection, Hashable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from propcache import cached_property

from tidegate.basics import ids, ranges, units, wall_clock
from tidegate.basics.ranges import END, Range
from tidegate.model import stop_reasons
from tidegate.model.catalog import Catalog, Dropper
from tidegate.model.events import AppliedFlow, LaneState
from tidegate.model.subjects import Lane
from tidegate.store.troubles import Trouble

_state = msgspec.json.Decoder(LaneState)


class Part(NamedTuple):
    """Stands for the triggers of a queue with `after < seq <= until`."""

    queue: str
    after: int
    until: int = END


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


class WaitingTriggers:
    """Stands for the triggers that a flow has yet to read. Discards split them into ranges."""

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
        self._states: dict[str, dict[int, LaneState]] = {}
        self._counts: dict[Hashable, int] = {}
        self._backlogs: dict[tuple[str, str], WaitingTriggers] = {}

    @cached_property
    def _holding(self) -> list[Trouble]:
        return [trouble for trouble in self._troubles() if trouble.holds_triggers]

    def once(self, name: Hashable, count: Callable[[], int]) -> int:
        """Keeps a count that each trigger of a list would otherwise work out again."""
        if name not in self._counts:
            self._counts[name] = count()
        return self._counts[name]

    def trouble(self, queue: str, lane: Lane) -> Trouble | None:
        """Returns the trouble, if any, that keeps Tidegate itself from working on this queue."""
        return next((t for t in self._holding if t.subject in (None, queue, lane.subject)), None)

    def states(self, flow_id: str) -> dict[int, LaneState]:
        if flow_id not in self._states:
            rows = self.db.execute("SELECT number, state FROM lanes WHERE flow_id = ?", (flow_id,))
            self._states[flow_id] = {number: _state.decode(state) for number, state in rows}
        return self._states[flow_id]

    def state(self, flow: AppliedFlow, lane: int) -> LaneState:
        return self.states(flow.id).get(lane) or LaneState()

    def why_inactive(self, flow: AppliedFlow) -> str | None:
        reason = self.catalog.why_inactive(flow, *self.states(flow.id).values())
        failed = stop_reasons.failed_trigger(reason)
        is_hidden = failed and self.hides_errors_of([failed])
        return stop_reasons.without_cause(reason) if reason and is_hidden else reason

    def hides_errors_of(self, trigger_ids: Collection[str]) -> bool:
        """One whose history has expired may have been erased, since nothing says so any more."""
        query = (
            "SELECT value, triggers.seq, hidden_errors.seq FROM json_each(?)"
            " LEFT JOIN triggers ON triggers.id = value LEFT JOIN hidden_errors USING (seq)"
        )
        old = wall_clock.seconds() - units.seconds(self.catalog.general.policies.history_retention)
        rows = self.db.execute(query, (msgspec.json.encode(list(trigger_ids)).decode(),))
        return any(hidden or (not seq and ids.made_at(one) < old) for one, seq, hidden in rows)

    def run_of(self, flow_id: str, seq: int) -> str | None:
        """Returns the id of the run in which the flow has this trigger's cycle in progress."""
        row = self.db.execute(
            "SELECT run_id FROM running WHERE flow_id = :flow AND low <= :seq AND high >= :seq"
            " AND :seq IN (SELECT value FROM json_each(seqs))",
            {"flow": flow_id, "seq": seq},
        ).fetchone()
        return row[0] if row else None

    def running(self, flow_id: str) -> list[tuple[str, int]]:
        """Returns the queue and the sequence of each of the flow's cycles in progress."""
        query = "SELECT queue, value FROM running, json_each(seqs) WHERE flow_id = ?"
        return [tuple(row) for row in self.db.execute(query, (flow_id,))]

    def queues(self, flow: AppliedFlow) -> Iterator[tuple[int, str]]:
        for lane in self.catalog.lanes(flow):
            yield from ((lane.number, queue) for queue in self.catalog.queues(flow, lane))

    def unread(self, flow: AppliedFlow, lane: int, queue: str) -> list[Part]:
        """Returns the ranges in which the flow has finished nothing. Some may be in progress."""
        read = self.catalog.read(flow, self.state(flow, lane), queue)
        return [Part(queue, *part) for part in self.catalog.kept(queue, flow.id, read)]

    def backlog(self, flow: AppliedFlow, lane: int, queue: str) -> WaitingTriggers:
        if (flow.id, queue) not in self._backlogs:
            left = self.unread(flow, lane, queue)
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
            " AND seq NOT IN (SELECT value FROM running, json_each(seqs) WHERE flow_id = :flow)"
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
