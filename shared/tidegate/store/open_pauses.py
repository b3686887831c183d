"""Folds the open pauses, and the deliveries that could end them, into a SQLite file.

The file is only a cache, which keeps a restart short and the pauses out of memory. Processes that
share a data folder share it too: each write also moves a position, so none is applied twice.
"""

import contextlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tidegate.model import keys, subjects
from tidegate.model.affected import WaitedIn
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import PausesEnded, TriggerEvent, TriggerPaused
from tidegate.store import streams
from tidegate.store.errors import NotDone
from tidegate.store.log import Entry, Log, spacing_of
from tidegate.store.troubles import Holdup, Trouble

_FORMAT = 1
_BATCH = 500
_TABLES = """
-- This changes when a part of the file is emptied, which makes all that was read from it worthless.
CREATE TABLE IF NOT EXISTS edition (one INTEGER PRIMARY KEY, number INTEGER);
INSERT OR IGNORE INTO edition VALUES (1, random());
-- Each subject has been read up to `seq`, whose event had this checksum.
CREATE TABLE IF NOT EXISTS positions (subject TEXT PRIMARY KEY, seq INTEGER, checksum INTEGER);
-- These are the sequences of the last PausesEnded, and of the PausesSettled that it repeats.
CREATE TABLE IF NOT EXISTS last_end (one INTEGER PRIMARY KEY, seq INTEGER, settled INTEGER);
-- `record` is the sequence of TriggerPaused. `due` is `until`, or 0 once it has its `delivery`.
CREATE TABLE IF NOT EXISTS pauses (
    flow_id TEXT, seq INTEGER, record INTEGER, step TEXT, object TEXT, until REAL, due REAL,
    source TEXT, key TEXT, after INTEGER, since REAL, delivery INTEGER, PRIMARY KEY (flow_id, seq)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS pauses_by_due ON pauses (due);
CREATE INDEX IF NOT EXISTS pauses_by_key ON pauses (source, key) WHERE source IS NOT NULL;
CREATE TABLE IF NOT EXISTS deliveries (
    source TEXT, key TEXT, seq INTEGER, received_at REAL, PRIMARY KEY (source, key, seq)
) WITHOUT ROWID;
"""
_FIRST_DELIVERY = (
    "(SELECT min(seq) FROM deliveries AS d WHERE d.source = pauses.source AND d.key = pauses.key"
    " AND d.received_at <= until AND (d.seq > after OR (d.seq < after AND d.received_at >= since)))"
)
_MATCH = (
    f"UPDATE pauses SET delivery = {_FIRST_DELIVERY},"
    f" due = CASE WHEN {_FIRST_DELIVERY} IS NULL THEN until ELSE 0 END WHERE source = ? AND key = ?"
)
_FORGET_PAUSES = ("DELETE FROM pauses", "DELETE FROM last_end")
_FORGET_DELIVERIES = (
    "DELETE FROM deliveries WHERE source = ?",
    "UPDATE pauses SET delivery = NULL, due = until WHERE source = ? AND delivery NOT NULL",
)
_OPEN = "SELECT flow_id, seq, record, object, source, key, delivery FROM pauses"


class Open(NamedTuple):
    flow_id: str
    seq: int
    record: int
    object: str | None
    # It waits for a delivery to the webhook with this id, and may have found one at this sequence.
    source: str | None
    key: str | None
    delivery: int | None


class OpenPauses:
    def __init__(self, log: Log, folder: Path) -> None:
        self._log = log
        self._path = folder / f"pauses-{_FORMAT}.sqlite"
        self._db: sqlite3.Connection | None = None
        self._checked = False

    @contextlib.contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db is None:
                db = sqlite3.connect(self._path, isolation_level=None)
                db.executescript(
                    f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;{_TABLES}"
                )
                self._db = db
            yield self._db
        except sqlite3.DatabaseError as error:
            self.close()
            if not isinstance(error, sqlite3.OperationalError):
                for suffix in ("", "-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            raise NotDone(f"cannot use {self._path.name} in the data folder: {error}") from None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        with self._using() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._db, self._checked = None, False

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._using() as db:
            return db.execute(query, values).fetchall()

    # Following the log

    def position(self, subject: str) -> int:
        rows = self._rows("SELECT seq FROM positions WHERE subject = ?", subject)
        return int(rows[0][0]) if rows else 0

    async def catch_up(self) -> None:
        await self._fold(streams.RUNS, subjects.ALL_PAUSES, _add_pauses)

    async def catch_up_deliveries(self, webhook_id: str) -> None:
        await self._fold(streams.TRIGGERS, subjects.all_lanes_of(webhook_id), _add_deliveries)

    async def _fold(
        self, stream: str, subject: str, add: Callable[[sqlite3.Connection, list[Entry]], None]
    ) -> None:
        await self.check()
        more, spacing = True, float("inf")
        while more:
            after = self.position(subject)
            entries, more = await self._log.read_on(stream, subject, after, _BATCH, spacing)
            if not entries:
                return
            with self._changing() as db:
                now = self.position(subject)
                if now >= after and (new := [entry for entry in entries if entry.seq > now]):
                    add(db, new)
                    mark = (subject, new[-1].seq, zlib.crc32(new[-1].data))
                    db.execute("INSERT OR REPLACE INTO positions VALUES (?,?,?)", mark)
            spacing, more = spacing_of(after, entries), more or now < after

    async def check(self) -> None:
        """Forgets what was read of a subject, unless the log still has the last event of that."""
        if self._checked:
            return
        for subject, seq, checksum in self._rows("SELECT * FROM positions"):
            is_pauses = subject == subjects.ALL_PAUSES
            entry = await self._log.at(streams.RUNS if is_pauses else streams.TRIGGERS, seq)
            if entry is None or zlib.crc32(entry.data) != checksum:
                with self._changing() as db:
                    db.execute("DELETE FROM positions WHERE subject = ?", (subject,))
                    db.execute("UPDATE edition SET number = random()")
                    source = () if is_pauses else (subjects.queue_owner(subject),)
                    for statement in _FORGET_PAUSES if is_pauses else _FORGET_DELIVERIES:
                        db.execute(statement, source)
        self._checked = True

    async def forget_purged(self) -> None:
        """A process that seldom looks can miss the end of a pause, if that is purged meanwhile."""
        end, first = (
            await self._log.end(streams.RUNS),
            await self._log.next(streams.RUNS, subjects.PAUSED, 0),
        )
        await self.catch_up()
        self._rows("DELETE FROM pauses WHERE record < ?", first.seq if first else end + 1)

    def forget(self, pause: Open) -> None:
        """Call it for a pause whose record is gone from the log."""
        query = "DELETE FROM pauses WHERE flow_id = ? AND seq = ? AND record = ?"
        self._rows(query, pause.flow_id, pause.seq, pause.record)

    def forget_delivery(self, pause: Open) -> None:
        with self._changing() as db:
            query = "DELETE FROM deliveries WHERE source = ? AND key = ? AND seq = ?"
            db.execute(query, (pause.source, pause.key, pause.delivery))
            db.execute(_MATCH, (pause.source, pause.key))

    def forget_deliveries(self, webhook_id: str, before: int) -> None:
        self._rows("DELETE FROM deliveries WHERE source = ? AND seq < ?", webhook_id, before)

    # Questions

    @property
    def edition(self) -> int:
        return int(self._rows("SELECT number FROM edition")[0][0])

    @property
    def last_end(self) -> tuple[int, int]:
        """Gives the sequence of the last PausesEnded, and that of its PausesSettled."""
        return next(iter(self._rows("SELECT seq, settled FROM last_end")), (0, 0))

    @property
    def next_due(self) -> float | None:
        due: float | None = self._rows("SELECT min(due) FROM pauses")[0][0]
        return due

    def due(self, now: float, most: int) -> list[Open]:
        rows = self._rows(f"{_OPEN} WHERE due <= ? ORDER BY due LIMIT ?", now, most)
        return list(map(Open._make, rows))

    def at(self, flow_id: str, seq: int) -> Open | None:
        rows = self._rows(f"{_OPEN} WHERE flow_id = ? AND seq = ?", flow_id, seq)
        return Open._make(rows[0]) if rows else None

    def within(self, place: WaitedIn) -> dict[str, list[int]]:
        """Returns the sequences of the triggers that are paused there, by their flows' ids."""
        condition = "flow_id = ? AND step = ?" if place.step else "source = ? AND ? IS NULL"
        query, found = f"SELECT flow_id, seq FROM pauses WHERE {condition}", dict[str, list[int]]()
        for flow_id, seq in self._rows(query, place.owner_id, place.step):
            found.setdefault(flow_id, []).append(seq)
        return found

    def records_up_to(self, seq: int) -> list[int]:
        return [one for (one,) in self._rows("SELECT record FROM pauses WHERE record <= ?", seq)]

    @property
    def objects(self) -> set[str]:
        return {name for (name,) in self._rows("SELECT object FROM pauses WHERE object NOT NULL")}

    @property
    def sources(self) -> set[str]:
        """Gives the ids of the webhooks that pauses wait for, with one look into the index each."""
        query, found = "SELECT min(source) FROM pauses WHERE source > ?", [""]
        while following := self._rows(query, found[-1])[0][0]:
            found.append(following)
        return set(found[1:])


def _add_pauses(db: sqlite3.Connection, entries: Sequence[Entry]) -> None:
    for entry in entries:
        event = entry.decode_without_body()
        if isinstance(event, TriggerPaused) and (pause := event.outcome.pause):
            until, awaited = pause.until.timestamp(), event.awaited
            own = (event.flow_id, event.outcome.seq, entry.seq, pause.step, event.trigger.object)
            since = awaited and awaited.since and awaited.since.timestamp()
            wait = (awaited.webhook_id, awaited.key, awaited.after) if awaited else (None,) * 3
            row = (*own, until, until, *wait, since)
            db.execute("INSERT OR REPLACE INTO pauses VALUES (?,?,?,?,?,?,?,?,?,?,?,NULL)", row)
            if awaited:
                db.execute(f"{_MATCH} AND flow_id = ? AND seq = ?", (*wait[:2], *own[:2]))
        elif isinstance(event, PausesEnded):
            ends = [(flow_id, seq) for flow_id, seqs in event.pauses.items() for seq in seqs]
            db.executemany("DELETE FROM pauses WHERE flow_id = ? AND seq = ?", ends)
            db.execute("INSERT OR REPLACE INTO last_end VALUES (1,?,?)", (entry.seq, event.settled))
        elif isinstance(event, Unreadable):
            cause = f"event {entry.seq} on {entry.subject} cannot be read: {event.cause}"
            advice = "see the docs on a damaged log"
            Holdup().set(Trouble("cannot keep track of a pause", cause, advice))


def _add_deliveries(db: sqlite3.Connection, entries: Sequence[Entry]) -> None:
    rows = []
    for entry in entries:
        event = entry.decode_without_body()
        # A replay or a woken trigger is for a flow, and is no news from the sender.
        if isinstance(event, TriggerEvent) and not (event.replay_of or event.woken_at):
            source = subjects.queue_owner(entry.subject)
            rows.append((source, keys.of(event), entry.seq, event.received_at.timestamp()))
    db.executemany("INSERT OR IGNORE INTO deliveries VALUES (?,?,?,?)", rows)
    db.executemany(f"{_MATCH} AND delivery IS NULL", {row[:2] for row in rows})
