"""Folds events into the tables, saving its position in the same transaction."""

import re
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from itertools import groupby
from typing import Any

import msgspec
import structlog
from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.basics.statuses import Status
from tidegate.model import keys, outcomes, subjects
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import (
    ERASED_LINE,
    Acted,
    ErasureProgressed,
    Event,
    HistoryExpired,
    LaneEvent,
    LogDamaged,
    Outcome,
    OutputLogged,
    ParkingEnded,
    PausesEnded,
    PayloadsExpired,
    ResultsStored,
    RunEvent,
    RunFinished,
    RunProgressed,
    RunStarted,
    TickSkipped,
    TriggerEvent,
    TriggerParked,
    TriggerPaused,
    TriggerReceived,
    TriggersErased,
    TriggersSkipped,
    TriggersWrittenOff,
)
from tidegate.store import streams
from tidegate.store.log import Entry
from tidegate_gateway.projection import acts, causes, courses, expiry, lane_rows, schema, scrubbing
from tidegate_gateway.projection.activity import Tally

_TRIGGER_VALUES = f"triggers VALUES ({','.join('?' * 19)})"
_LABEL = "SELECT ?1, ?2, ?3 WHERE NOT EXISTS (SELECT 1 FROM erased WHERE seq = ?1)"
_DOTS_IN_A_QUEUE = 4
Row = tuple[Any, ...]
_WithOutcomes = LaneEvent | TriggerParked | TriggerPaused | ParkingEnded | TriggersWrittenOff


def _stamp(time: datetime | None) -> float | None:
    return time.timestamp() if time else None


def _only_for(event: _WithOutcomes, outcome: Outcome) -> str | None:
    return event.flow_id if outcome.woken_at else None


def _report(entry: Entry, event: Unreadable) -> None:
    structlog.get_logger().warning(
        "event_unreadable", subject=entry.subject, seq=entry.seq, cause=event.cause
    )


def _stand_in(entry: Entry) -> TriggerReceived | None:
    """A trigger that cannot be read still needs a status, and an id to be discarded by."""
    if entry.subject.count(".") != _DOTS_IN_A_QUEUE:
        return None
    named = re.search(rb'"triggerId": ?"(\w{1,64})"', entry.data)
    trigger_id = named[1].decode() if named else f"unreadable-{entry.seq}"
    return TriggerReceived(trigger_id, "webhook", wall_clock.now(), 0)


class Writer:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.positions: tuple[int, int] = db.execute("SELECT triggers, runs FROM meta").fetchone()
        rows = db.execute("SELECT subject, id, total FROM queues").fetchall()
        self._queue_ids: dict[str, int] = {subject: number for subject, number, _ in rows}
        self._labels: list[Row] = []
        self._tally = Tally()
        self._totals: dict[int, int] = {number: total for _, number, total in rows}

    def add_triggers(self, entries: list[Entry], position: int) -> None:
        with self._db:
            rows: list[Row] = []
            for entry in entries:
                if row := self._received(entry):
                    self._totals[row[2]] += 1
                    rows.append((*row, self._totals[row[2]], None, None))
            self._insert(f"INSERT OR REPLACE INTO {_TRIGGER_VALUES}", rows)
            self._db.executemany(f"INSERT OR IGNORE INTO labels {_LABEL}", self._labels)
            self._labels.clear()
            self._db.executemany(
                "UPDATE queues SET total = ? WHERE id = ?",
                [(self._totals[queue], queue) for queue in {row[2] for row in rows}],
            )
            self._db.execute("UPDATE meta SET triggers = ?", (position,))
            self._mark(streams.TRIGGERS, entries)

    def add_runs(self, entries: list[Entry], position: int) -> None:
        with self._db:
            for entry in entries:
                if isinstance(event := entry.decode(), Unreadable):
                    _report(entry, event)
                else:
                    self._add(entry.seq, event)
            self._tally.write(self._db)
            self._db.execute("UPDATE meta SET runs = ?", (position,))
            self._mark(streams.RUNS, entries)

    def add_definitions(self, entries: list[Entry], _position: int) -> None:
        """Keeps only a mark, to notice lost definitions. The catalog holds their content."""
        with self._db:
            self._mark(streams.DEFINITIONS, entries)

    def _mark(self, stream: str, entries: list[Entry]) -> None:
        for last in entries[-1:]:
            mark = (stream, last.seq, zlib.crc32(last.data))
            self._db.execute("INSERT OR REPLACE INTO marks VALUES (?,?,?)", mark)

    def _received(self, entry: Entry) -> Row | None:
        if subjects.topic_of(entry.subject):
            return None
        event = entry.decode_without_body()
        if isinstance(event, Unreadable):
            _report(entry, event)
            event = _stand_in(entry)
        if isinstance(event, TickSkipped):
            tick = outcomes.of_skipped_tick(entry.seq, event)
            skipped = schema.skipped_ticks(entry.subject)
            return (*self._columns_of(skipped, "schedule", None, tick), tick.reason, None, None)
        # A scheduled flow's tick gets no row if it only starts work on its webhook's deliveries.
        if not isinstance(event, TriggerEvent) or (event.kind == "schedule" and event.webhook):
            return None
        if event.labels and not event.woken_at:
            self._labels += ((entry.seq, *label) for label in event.labels.items())
        # A flow's delayed triggers share one queue here. When one is due, its row is replaced.
        queue = self._queue_id(entry.subject.removesuffix(f".{event.trigger_id}"))
        return (
            *(entry.seq, event.trigger_id, queue, event.kind, event.webhook),
            *(event.received_at.timestamp(), event.size, outcomes.content_type(event)),
            *(_stamp(event.woken_at or event.due_at), outcomes.ticks(event), event.replay_of),
            *(entry.seq if event.woken_at else 0, event.caused_by, None),
            " ".join(event.only_for) or None,
            keys.of(event) if event.key else None,
        )

    def _columns_of(self, queue: str, kind: str, webhook: str | None, o: Outcome) -> Row:
        return (
            *(o.seq, o.id, self._queue_id(queue), kind, webhook, o.received_at.timestamp()),
            *(o.size, o.content_type, _stamp(o.woken_at or o.due_at), o.ticks, o.replay_of),
            *(o.seq if o.woken_at else 0, o.caused_by),
        )

    def _insert(self, statement: str, triggers: list[Row]) -> None:
        self._db.executemany(statement, triggers)
        for block, rows in groupby(triggers, lambda row: row[0] // schema.BLOCK):
            times = [row[5] for row in rows]
            self._db.execute(
                "INSERT INTO blocks VALUES (?,?,?) ON CONFLICT (block) DO UPDATE SET"
                " earliest = min(earliest, excluded.earliest),"
                " latest = max(latest, excluded.latest)",
                (block, min(times), max(times)),
            )

    def _queue_id(self, subject: str) -> int:
        if subject not in self._queue_ids:
            added = self._db.execute("INSERT INTO queues VALUES (NULL, ?, 0, 0)", (subject,))
            self._queue_ids[subject] = added.lastrowid or 0
            self._totals[added.lastrowid or 0] = 0
        return self._queue_ids[subject]

    def _add(self, seq: int, event: Event | None) -> None:
        if isinstance(event, LaneEvent):
            lane_rows.note(self._db, event)
        match event:
            case RunEvent():
                self._run(seq, event)
            case OutputLogged():
                self._output(seq, event)
            case TriggersSkipped():
                self._without_run(seq, event)
                self._outcomes(seq, event, event.kind, event.webhook, event.triggers)
            case TriggerParked(restated=True):
                self._supersede(seq, event, event.trigger.kind, event.trigger.webhook)
                self._keep_labels(event.trigger)
            case TriggerParked():
                self._keep_labels(event.trigger)
            case TriggerPaused():
                self._pause(seq, event)
                self._keep_labels(event.trigger)
            case Acted():
                acts.note(self._db, seq, event)
            case TriggersErased():
                self._erase(seq, event)
            case ErasureProgressed():
                self._db.execute("UPDATE meta SET erased = ?", (event.done,))
            case PausesEnded():
                self._end_pauses(seq, event)
            case ResultsStored():
                rows = [(event.run_id, at, seq, value) for at, value in event.results.items()]
                self._db.executemany("INSERT OR IGNORE INTO results VALUES (?,?,?,?)", rows)
            case ParkingEnded():
                self._supersede(seq, event, event.kind, event.webhook)
            case TriggersWrittenOff():
                self._write_off(seq, event)
            case LogDamaged():
                self._damage(seq, event)
            case PayloadsExpired():
                expiry.payloads(self._db, {self._queue_id(q): at for q, at in event.queues.items()})
                expiry.single_payloads(self._db, event.triggers)
            case HistoryExpired():
                expiry.history(self._db, event.until)

    def _run(self, seq: int, event: RunEvent) -> None:
        known = self._db.execute(
            "SELECT seq, cycles, steps FROM runs WHERE id = ?", (event.run_id,)
        ).fetchone()
        labels = event.steps if isinstance(event, RunStarted) else []
        run, cycles, steps = known or (seq, 0, msgspec.json.encode(labels))
        fresh: list[Outcome] = []
        status, finished_at, error, reason = Status.RUNNING, None, None, None
        if isinstance(event, RunProgressed):
            fresh = event.triggers
        elif isinstance(event, RunFinished):
            # The run's first events may be purged, so a count cannot tell which cycles are new.
            query = "SELECT seq FROM cycles WHERE run = ?"
            seen = {row[0] for row in self._db.execute(query, (run,))} if cycles else set()
            fresh = [outcome for outcome in event.triggers if outcome.seq not in seen]
            status, finished_at, reason = event.status, event.finished_at.timestamp(), event.reason
            if error := event.error:
                failures = [outcome.seq for outcome in event.triggers if outcome.error]
                error = scrubbing.ERROR if scrubbing.any_hidden(self._db, failures) else error
        ended = [outcome for outcome in fresh if outcome.is_cycle]
        row = (
            *(run, seq, event.flow, event.flow_id, event.run_id, status, event.kind),
            *(cycles + len(ended), event.started_at.timestamp(), finished_at, error, reason, steps),
        )
        self._db.execute("INSERT OR REPLACE INTO runs VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)", row)
        if fresh:
            self._outcomes(run, event, event.kind, event.webhook, fresh)
            self._tally.note(event.flow_id, ended)

    def _keep_labels(self, copy: TriggerEvent) -> None:
        """A parked or paused trigger can outlast its first event, and must still be found."""
        if copy.labels:
            query = "SELECT min(seq) FROM triggers WHERE id = ?"
            first = self._db.execute(query, (copy.trigger_id,)).fetchone()[0]
            rows = [(first, *label) for label in copy.labels.items() if first]
            self._db.executemany(f"INSERT OR IGNORE INTO labels {_LABEL}", rows)

    def _erase(self, seq: int, event: TriggersErased) -> None:
        rows = [
            (*self._columns_of(one.queue, one.kind, one.webhook, one.facts), *[None] * 6)
            for one in event.triggers
        ]
        self._insert(f"INSERT OR IGNORE INTO {_TRIGGER_VALUES}", rows)
        scrubbing.hide(self._db, seq, event)

    def _without_run(self, seq: int, event: _WithOutcomes) -> None:
        self._db.execute(
            "INSERT INTO runs (seq, last, flow, flow_id) VALUES (?,?,?,?)",
            (seq, seq, event.flow, event.flow_id),
        )

    def _supersede(
        self, seq: int, event: TriggerParked | ParkingEnded, kind: str, webhook: str | None
    ) -> None:
        changed = self._db.execute(
            "UPDATE cycles SET parked = -1 WHERE seq = ? AND flow = ? AND parked = 1",
            (event.outcome.seq, event.flow),
        )
        self._count(event.flow_id, [(Status.ERROR, -changed.rowcount)])
        self._without_run(seq, event)
        self._outcomes(seq, event, kind, webhook, [event.outcome])

    def _pause(self, seq: int, event: TriggerPaused) -> None:
        row = (event.flow_id, event.outcome.seq, seq)
        self._db.execute("INSERT OR REPLACE INTO pauses VALUES (?,?,?)", row)
        if event.restated:
            self._without_run(seq, event)
            self._outcomes(seq, event, event.trigger.kind, event.trigger.webhook, [event.outcome])

    def _end_pauses(self, seq: int, event: PausesEnded) -> None:
        for flow_id, seqs in event.pauses.items():
            rows = [(flow_id, one) for one in seqs]
            self._db.executemany("DELETE FROM pauses WHERE flow_id = ? AND seq = ?", rows)
            if event.reason:
                self._db.execute(
                    "INSERT INTO runs (seq, last, flow_id) VALUES (?,?,?)", (seq, seq, flow_id)
                )
                dropped = self._db.executemany(
                    "INSERT INTO cycles SELECT cycles.seq, ?, cycles.flow, 'SKIPPED', attempt,"
                    " ?, ?, NULL, ?, NULL, 0, '[]', NULL, NULL FROM cycles CROSS JOIN runs"
                    " ON run = runs.seq WHERE flow_id = ? AND cycles.seq = ? LIMIT 1",
                    [(seq, *[_stamp(event.settled_at)] * 2, event.reason, *row) for row in rows],
                )
                self._count(flow_id, [(Status.SKIPPED, dropped.rowcount)])

    def _outcomes(
        self, run: int, event: _WithOutcomes, kind: str, webhook: str | None, ended: list[Outcome]
    ) -> None:
        # The trigger stream may be behind, or may have purged these triggers.
        listed = msgspec.json.encode([o.seq for o in ended]).decode()
        query = "SELECT seq FROM json_each(?) CROSS JOIN triggers ON seq = value"
        known = {seq for (seq,) in self._db.execute(query, (listed,))}
        if unknown := [o for o in ended if o.seq not in known]:
            self._insert(
                f"INSERT OR IGNORE INTO {_TRIGGER_VALUES}",
                [
                    (
                        *self._columns_of(event.queue, kind, webhook, o),
                        None,
                        _only_for(event, o),
                        *[None] * 4,
                    )
                    for o in unknown
                ],
            )
        rows = [
            (
                *(o.seq, run, event.flow, o.status.value, o.attempt, o.started_at.timestamp()),
                *(o.finished_at.timestamp(), o.error, o.reason, _stamp(o.retry_at)),
                *(int(o.parked), msgspec.json.encode(o.steps), courses.stored(o)),
                o.error and causes.of(o.error),
            )
            for o in ended
        ]
        self._db.executemany(f"INSERT OR REPLACE INTO cycles VALUES ({','.join('?' * 14)})", rows)
        self._count(event.flow_id, Counter(outcome.status for outcome in ended).items())

    def _count(self, flow_id: str | None, changes: Iterable[tuple[Status, int]]) -> None:
        self._db.executemany(
            "INSERT INTO counts VALUES (?,?,?)"
            " ON CONFLICT (flow_id, status) DO UPDATE SET count = count + excluded.count",
            [(flow_id, status, change) for status, change in changes if status.final],
        )

    def _write_off(self, seq: int, event: TriggersWrittenOff) -> None:
        rows = []
        for o in event.triggers:
            # Only a skipped tick has a reason of its own. The catalog knows what was discarded.
            queue = schema.skipped_ticks(event.queue) if o.reason else event.queue
            columns = self._columns_of(queue, event.kind, event.webhook, o)
            rows.append((*columns, o.reason, _only_for(event, o), None, None, seq, None))
        self._insert(f"INSERT OR IGNORE INTO {_TRIGGER_VALUES}", rows)
        self._db.executemany(
            "UPDATE triggers SET written_off = ? WHERE seq = ? OR (id = ? AND leg = ?)",
            [(seq, o.seq, o.id, o.seq if o.woken_at else 0) for o in event.triggers],
        )
        if event.flow_id:
            self._without_run(seq, event)
            dropped = (self._as_discarded(event.flow_id, outcome) for outcome in event.triggers)
            self._outcomes(seq, event, event.kind, event.webhook, list(filter(None, dropped)))

    def _as_discarded(self, flow_id: str, outcome: Outcome) -> Outcome | None:
        """Returns the outcome with its last attempt's error, or None if it had ended already."""
        last = self._db.execute(
            "SELECT cycles.status, attempt, cycles.error FROM cycles JOIN runs ON run = runs.seq"
            " WHERE cycles.seq = ? AND flow_id = ? ORDER BY run DESC",
            (outcome.seq, flow_id),
        ).fetchone()
        status, attempt, error = last or (Status.QUEUED, 0, None)
        if status != Status.QUEUED:
            return None
        return replace(outcome, attempt=attempt, error=error, reason=outcomes.DISCARDED)

    def _damage(self, seq: int, event: LogDamaged) -> None:
        self._db.execute(
            "INSERT INTO damages VALUES (?,?,?,?)",
            (seq, event.stream, event.count, event.noticed_at.timestamp()),
        )
        self._db.executemany(
            "INSERT OR IGNORE INTO lost VALUES (?,?,?,?)",
            [(t.id, seq, t.webhook, t.received_at.timestamp()) for t in event.triggers],
        )

    def _output(self, seq: int, event: OutputLogged) -> None:
        rows = [
            (
                *(event.run_id, number, seq, line.seq, event.flow),
                *(line.time.timestamp(), line.level, line.message, line.step),
            )
            for number, line in enumerate(event.lines, event.first)
            if line.seq != ERASED_LINE
        ]
        self._db.executemany("INSERT OR IGNORE INTO lines VALUES (?,?,?,?,?,?,?,?,?)", rows)
