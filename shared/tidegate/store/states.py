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
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from tidegate.basics.units import KIB, MIB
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
_PUT_PROGRESS = "INSERT OR REPLACE INTO flows VALUES (?,?,?,?)"


# A random write costs a page, so changes wait in this much memory and are then written in order.
_RECENT_BYTES, _BYTES_PER_CHANGE = 32 * MIB, 300
_ROWS_AT_ONCE = 2000


class _Progress(NamedTuple):
    seq: int = 0
    checksum: int = 0
    written: int = 0


@dataclass
class _Recent:
    """Holds what has been read of a flow, and is not in the file yet. The log still has it."""

    progress: _Progress
    states: dict[str, tuple[bytes, int]] = field(default_factory=dict)
    weight: int = 0


class States:
    def __init__(self, log: Log, folder: Path, owner: str) -> None:
        self._log = log
        self._path, self._lock = _free_file(folder, owner)
        self._db: sqlite3.Connection | None = None
        self._checked: set[str] = set()
        self._recent: dict[str, _Recent] = {}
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
        if (recent := self._recent.get(flow_id)) and key in recent.states:
            return recent.states[key][0]
        with self._using() as db:
            query = "SELECT value FROM states WHERE flow_id = ? AND key = ?"
            row = db.execute(query, (flow_id, key)).fetchone()
        return bytes(row[0]) if row else b""

    def _progress(self, flow_id: str) -> _Progress:
        if recent := self._recent.get(flow_id):
            return recent.progress
        with self._using() as db:
            query = "SELECT seq, checksum, written FROM flows WHERE id = ?"
            return _Progress(*db.execute(query, (flow_id,)).fetchone() or ())

    async def catch_up(self, flow_id: str, *, into_file: bool = False) -> int:
        """Returns the sequence that has been reached. `part` and `is_wasteful` need `into_file`."""
        async with self._folding[flow_id]:
            after, checksum, _ = self._progress(flow_id)
            if flow_id not in self._checked:
                entry = await self._log.at(streams.RUNS, after) if after else None
                if entry is None or zlib.crc32(entry.data) != checksum:
                    self.forget(flow_id)
                    after = 0
            self._checked.add(flow_id)
            more, spacing, subject = True, float("inf"), subjects.states(flow_id)
            while more:
                entries, more = await self._log.read_on(streams.RUNS, subject, after, 50, spacing)
                for entry in entries:
                    await self._add(flow_id, entry)
                    # A long fold must not hold up the process's heartbeats.
                    await asyncio.sleep(0)
                spacing, after = spacing_of(after, entries), entries[-1].seq if entries else after
            if into_file:
                await self._write_recent(flow_id)
            return after

    async def _add(self, flow_id: str, entry: Entry) -> None:
        event, written = entry.decode(), self._progress(flow_id).written
        progress = _Progress(entry.seq, zlib.crc32(entry.data), written)
        if isinstance(event, StatesRestated):
            await self._write_recent(flow_id)
            return self._restate(flow_id, event, progress)
        states = (event if isinstance(event, StatesSaved) else entry.expect(StatesSaved)).states
        recent = self._recent.setdefault(flow_id, _Recent(progress))
        recent.progress = progress._replace(written=written + len(states))
        recent.states.update((key, (value, entry.seq)) for key, value in states.items())
        # Repeated keys count too, which limits what a restart has to read again.
        recent.weight += sum(map(len, states.values())) + _BYTES_PER_CHANGE * len(states)
        if recent.weight * len(self._recent) > _RECENT_BYTES:
            await self._write_recent(flow_id)
        return None

    async def _write_recent(self, flow_id: str) -> None:
        if (recent := self._recent.get(flow_id)) is None:
            return
        names = sorted(recent.states)
        with self._using() as db:
            # After a crash halfway the rows would be ahead of the progress, so all is read anew.
            db.execute("DELETE FROM flows WHERE id = ?", (flow_id,))
        for start in range(0, len(names), _ROWS_AT_ONCE):
            some = ((key, *recent.states[key]) for key in names[start : start + _ROWS_AT_ONCE])
            with self._using() as db:
                db.executemany(_PUT, [(flow_id, *row, row[-1]) for row in some])
            await asyncio.sleep(0)
        with self._using() as db:
            db.execute(_PUT_PROGRESS, (flow_id, *recent.progress))
        self._recent.pop(flow_id, None)

    def _restate(self, flow_id: str, event: StatesRestated, progress: _Progress) -> None:
        rows = [(flow_id, *one, progress.seq, event.as_of) for one in event.states.items()]
        with self._using() as db:
            db.executemany(_PUT, rows)
            if event.is_last:
                query = "DELETE FROM states WHERE flow_id = ? AND version <= ?"
                db.execute(query, (flow_id, event.as_of))
                progress = progress._replace(written=0)
            db.execute(_PUT_PROGRESS, (flow_id, *progress))

    def forget(self, flow_id: str) -> None:
        self._recent.pop(flow_id, None)
        with self._using() as db:
            db.execute("DELETE FROM states WHERE flow_id = ?", (flow_id,))
            db.execute("DELETE FROM flows WHERE id = ?", (flow_id,))

    @property
    def flows(self) -> set[str]:
        with self._using() as db:
            return {flow_id for (flow_id,) in db.execute("SELECT id FROM flows")} | set(
                self._recent
            )

    def is_wasteful(self, flow_id: str) -> bool:
        """Tells whether the flow's changes outweigh its states."""
        with self._using() as db:
            query = "SELECT count(*) FROM states WHERE flow_id = ?"
            size: int = db.execute(query, (flow_id,)).fetchone()[0]
        return self._progress(flow_id).written > 2 * size + 1000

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
