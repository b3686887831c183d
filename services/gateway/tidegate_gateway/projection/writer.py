"""Folds events into the tables, saving its position in the same transaction."""

import sqlite3
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from tidegate.events import (
    LaneEvent,
    Outcome,
    OutputLogged,
    RunDue,
    RunEvent,
    RunFinished,
    RunProgressed,
    RunStarted,
    TickSkipped,
    TriggerEvent,
    TriggersSkipped,
)
from tidegate.log import Entry
from tidegate.statuses import Status
from tidegate_gateway.projection import schema


def remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _create(path: Path, log_id: str) -> None:
    """Built aside and moved into place, so that no reader sees it without its tables."""
    draft = path.with_suffix(".new")
    remove(draft)
    db = sqlite3.connect(draft)
    db.executescript(f"{schema.TABLES} PRAGMA user_version = {schema.FORMAT};")
    with db:
        db.execute("INSERT INTO meta VALUES (?, 0, 0)", (log_id,))
    db.execute("PRAGMA journal_mode = WAL")
    db.close()
    remove(path)
    draft.replace(path)


def _fits(path: Path, log_id: str, ends: tuple[int, int]) -> bool:
    if not path.exists():
        return False
    db = sqlite3.connect(path)
    try:
        version = db.execute("PRAGMA user_version").fetchone()[0]
        found_id, triggers, runs = db.execute("SELECT log_id, triggers, runs FROM meta").fetchone()
    except sqlite3.DatabaseError:
        return False
    finally:
        db.close()
    # Ahead of the log: the broker was restored from a backup.
    return (
        (version, found_id) == (schema.FORMAT, log_id) and triggers <= ends[0] and runs <= ends[1]
    )


class Writer:
    def __init__(self, path: Path, log_id: str, ends: tuple[int, int]) -> None:
        if not _fits(path, log_id, ends):
            _create(path, log_id)
        self._db = sqlite3.connect(path)
        # A power cut may lose the last transactions, which the log then supplies again.
        self._db.executescript("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 4000;")
        self.positions: tuple[int, int] = self._db.execute(
            "SELECT triggers, runs FROM meta"
        ).fetchone()
        rows = self._db.execute("SELECT subject, id, total FROM queues").fetchall()
        self._queue_ids: dict[str, int] = {subject: number for subject, number, _ in rows}
        self._totals: dict[int, int] = {number: total for _, number, total in rows}

    def add_triggers(self, entries: list[Entry]) -> None:
        with self._db:
            rows = [row for entry in entries if (row := self._trigger_row(entry))]
            self._db.executemany(
                "INSERT OR REPLACE INTO triggers VALUES (?,?,?,?,?,?,?,?,?,?,?,?)", rows
            )
            self._db.executemany(
                "UPDATE queues SET total = ? WHERE id = ?",
                [(self._totals[queue], queue) for queue in {row[2] for row in rows}],
            )
            self._db.execute("UPDATE meta SET triggers = ?", (entries[-1].seq,))

    def _trigger_row(self, entry: Entry) -> tuple[Any, ...] | None:
        event = entry.decode()
        details: tuple[Any, ...]
        if isinstance(event, TickSkipped):
            subject, due_at = schema.skipped_ticks(entry.subject), event.due_at.timestamp()
            details = ("schedule", due_at, 0, None, None, due_at, event.ticks, event.reason)
        # A tick that drains a webhook shows through the deliveries that it takes.
        elif isinstance(event, TriggerEvent) and not (event.kind == "schedule" and event.webhook):
            # A flow's delayed triggers share a queue here. RunDue replaces each by its id.
            subject = entry.subject.removesuffix(f".{event.trigger_id}")
            details = (
                *(event.kind, event.received_at.timestamp(), event.size, event.content_type[:200]),
                *(event.webhook, event.due_at and event.due_at.timestamp()),
                *(event.ticks if isinstance(event, RunDue) else None, None),
            )
        else:
            return None
        queue = self._queue_id(subject)
        self._totals[queue] += 1
        return (entry.seq, event.trigger_id, queue, self._totals[queue], *details)

    def add_runs(self, entries: list[Entry]) -> None:
        with self._db:
            for entry in entries:
                event = entry.decode()
                if isinstance(event, RunEvent):
                    self._run_event(entry.seq, event)
                elif isinstance(event, TriggersSkipped):
                    self._skipped(entry.seq, event)
                elif isinstance(event, OutputLogged):
                    self._output(event)
            self._db.execute("UPDATE meta SET runs = ?", (entries[-1].seq,))

    def _queue_id(self, subject: str) -> int:
        if subject not in self._queue_ids:
            added = self._db.execute("INSERT INTO queues VALUES (NULL, ?, 0)", (subject,))
            self._queue_ids[subject] = added.lastrowid or 0
            self._totals[added.lastrowid or 0] = 0
        return self._queue_ids[subject]

    def _run_event(self, seq: int, event: RunEvent) -> None:
        known = self._db.execute(
            "SELECT seq, cycles FROM runs WHERE id = ?", (event.run_id,)
        ).fetchone()
        run, cycles = known or (seq, 0)
        fresh: list[Outcome] = []
        status, finished_at, error, reason = Status.RUNNING, None, None, None
        if isinstance(event, RunProgressed):
            fresh = event.triggers
        elif isinstance(event, RunFinished):
            fresh = event.triggers[cycles:]
            status, finished_at, reason = event.status, event.finished_at.timestamp(), event.reason
            error = next((o.error for o in reversed(event.triggers) if o.error), None)
        self._db.execute(
            "INSERT OR REPLACE INTO runs VALUES (?,?,?,?,?,?,?,?,?,?,?)",
            (
                *(run, event.run_id, event.flow, event.flow_id, status, event.kind),
                *(cycles + len(fresh), event.started_at.timestamp(), finished_at, error, reason),
            ),
        )
        self._lane(event, event.run_id)
        self._outcomes(run, event, fresh)

    def _skipped(self, seq: int, event: TriggersSkipped) -> None:
        self._db.execute(
            "INSERT INTO runs (seq, flow, flow_id) VALUES (?,?,?)", (seq, event.flow, event.flow_id)
        )
        self._lane(event, None)
        self._outcomes(seq, event, event.triggers)

    def _lane(self, event: LaneEvent, run_id: str | None) -> None:
        current = event.current if isinstance(event, RunStarted | RunProgressed) else None
        state = msgspec.json.encode(event.state)
        self._db.execute(
            "INSERT OR REPLACE INTO lanes VALUES (?,?,?,?,?,?)",
            (event.flow_id, event.lane_number, state, run_id, event.queue, current),
        )

    def _outcomes(self, run: int, event: LaneEvent, outcomes: list[Outcome]) -> None:
        if not outcomes:
            return
        queue = self._queue_id(event.queue)
        # The trigger stream may be behind, or may have purged these triggers.
        self._db.executemany(
            "INSERT OR IGNORE INTO triggers (seq, id, queue, kind, received_at, size)"
            " VALUES (?,?,?,?,?,?)",
            [(o.seq, o.id, queue, event.kind, o.received_at.timestamp(), o.size) for o in outcomes],
        )
        self._db.executemany(
            "INSERT OR REPLACE INTO cycles VALUES (?,?,?,?,?,?,?,?,?)",
            [
                (
                    *(o.seq, run, event.flow, o.status.value, o.attempt),
                    *(o.started_at.timestamp(), o.finished_at.timestamp(), o.error, o.reason),
                )
                for o in outcomes
            ],
        )
        counts = Counter(outcome.status for outcome in outcomes)
        self._db.executemany(
            "INSERT INTO counts VALUES (?,?,?)"
            " ON CONFLICT DO UPDATE SET count = count + excluded.count",
            [(event.flow_id, status, count) for status, count in counts.items() if status.final],
        )

    def _output(self, event: OutputLogged) -> None:
        self._db.executemany(
            "INSERT OR IGNORE INTO lines VALUES (?,?,?,?,?,?,?,?)",
            [
                (
                    *(event.run_id, number, line.seq, event.flow),
                    *(line.time.timestamp(), line.level, line.message, line.step),
                )
                for number, line in enumerate(event.lines, event.first)
            ],
        )
