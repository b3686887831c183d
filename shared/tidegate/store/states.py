"""Folds the flows' `ctx.state` into a SQLite file, which keeps it out of memory.

The file is only a cache. Each process has one to itself, and finds it again after a restart.
"""

import asyncio
import contextlib
import fcntl
import itertools
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tidegate.basics.units import KIB
from tidegate.model import subjects
from tidegate.model.events import StatesRestated, StatesSaved
from tidegate.store import streams
from tidegate.store.errors import NotDone
from tidegate.store.log import Entry, Log, spacing_of

# In base64, this and one more state of the largest size fit an event.
BYTES_PER_EVENT = 256 * KIB
_SET_UP = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16000;
-- A flow has been read up to `seq`. `written` counts its changes since it was last restated.
CREATE TABLE IF NOT EXISTS flows (
    id TEXT PRIMARY KEY, seq INTEGER, checksum INTEGER, written INTEGER
);
-- A state that was removed keeps its row until then, or an older one could be restated over it.
CREATE TABLE IF NOT EXISTS states (
    flow_id TEXT, key TEXT, value BLOB, version INTEGER, PRIMARY KEY (flow_id, key)
) WITHOUT ROWID;
"""
_PUT = (
    "INSERT INTO states VALUES (?,?,?,?) ON CONFLICT (flow_id, key)"
    " DO UPDATE SET value = excluded.value, version = excluded.version WHERE version <= ?"
)


class States:
    def __init__(self, log: Log, folder: Path, owner: str) -> None:
        self._log = log
        self._path, self._lock = _free_file(folder, owner)
        self._db: sqlite3.Connection | None = None
        self._checked: set[str] = set()
        self._folding: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db is None:
                self._db = sqlite3.connect(self._path)
                self._db.executescript(_SET_UP)
            with self._db:
                yield self._db
        except sqlite3.OperationalError as error:
            raise NotDone(f"cannot use {self._path.name} in the data folder: {error}") from None
        except sqlite3.DatabaseError:
            # Lanes count on what has been folded, so the process ends, and builds the file anew.
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            raise

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._lock.close()

    def get(self, flow_id: str, key: str) -> bytes:
        if flow_id not in self._checked:
            # The log has none of this flow's states, so what the file has is of another log.
            return b""
        with self._using() as db:
            query = "SELECT value FROM states WHERE flow_id = ? AND key = ?"
            row = db.execute(query, (flow_id, key)).fetchone()
        return bytes(row[0]) if row else b""

    def _progress(self, flow_id: str) -> tuple[int, ...]:
        with self._using() as db:
            query = "SELECT seq, checksum, written FROM flows WHERE id = ?"
            return tuple(db.execute(query, (flow_id,)).fetchone() or (0, 0, 0))

    async def catch_up(self, flow_id: str) -> int:
        """Returns the sequence that has been reached."""
        async with self._folding[flow_id]:
            after, checksum, _ = self._progress(flow_id)
            if after and flow_id not in self._checked:
                entry = await self._log.at(streams.RUNS, after)
                if entry is None or zlib.crc32(entry.data) != checksum:
                    self.forget(flow_id)
                    after = 0
            self._checked.add(flow_id)
            more, spacing, subject = True, float("inf"), subjects.states(flow_id)
            while more:
                entries, more = await self._log.read_on(streams.RUNS, subject, after, 50, spacing)
                for entry in entries:
                    self._add(flow_id, entry)
                    # A long fold must not hold up the process's heartbeats.
                    await asyncio.sleep(0)
                spacing, after = spacing_of(after, entries), entries[-1].seq if entries else after
            return after

    def _add(self, flow_id: str, entry: Entry) -> None:
        event = entry.decode()
        event = event if isinstance(event, StatesRestated) else entry.expect(StatesSaved)
        as_of = event.as_of if isinstance(event, StatesRestated) else entry.seq
        written = self._progress(flow_id)[2] + len(event.states) * isinstance(event, StatesSaved)
        with self._using() as db:
            db.executemany(
                _PUT, [(flow_id, *one, entry.seq, as_of) for one in event.states.items()]
            )
            if isinstance(event, StatesRestated) and event.is_last:
                db.execute(
                    "DELETE FROM states WHERE flow_id = ? AND version <= ?", (flow_id, as_of)
                )
                written = 0
            row = (flow_id, entry.seq, zlib.crc32(entry.data), written)
            db.execute("INSERT OR REPLACE INTO flows VALUES (?,?,?,?)", row)

    def forget(self, flow_id: str) -> None:
        with self._using() as db:
            db.execute("DELETE FROM states WHERE flow_id = ?", (flow_id,))
            db.execute("DELETE FROM flows WHERE id = ?", (flow_id,))

    @property
    def flows(self) -> set[str]:
        with self._using() as db:
            return {flow_id for (flow_id,) in db.execute("SELECT id FROM flows")}

    def is_wasteful(self, flow_id: str) -> bool:
        """Tells whether the flow's changes outweigh its states."""
        with self._using() as db:
            query = "SELECT count(*) FROM states WHERE flow_id = ?"
            size: int = db.execute(query, (flow_id,)).fetchone()[0]
        return self._progress(flow_id)[2] > 2 * size + 1000

    def part(self, flow_id: str, after: str) -> dict[str, bytes]:
        """Returns as many of the states past this key as fit an event."""
        part, size = {}, 0
        query = (
            "SELECT key, value FROM states"
            " WHERE flow_id = ? AND key > ? AND length(value) ORDER BY key"
        )
        with self._using() as db, contextlib.closing(db.execute(query, (flow_id, after))) as rows:
            for key, value in rows:
                part[key] = value
                if (size := size + len(key) + len(value)) >= BYTES_PER_EVENT:
                    break
        return part


def _free_file(folder: Path, owner: str) -> tuple[Path, IO[str]]:
    for number in itertools.count(1):
        lock = (folder / f"{owner}-{number}.lock").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return folder / f"{owner}-{number}.sqlite", lock
    raise AssertionError
