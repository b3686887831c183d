"""Finds events that the broker has lost without a trace, by comparing the projection with the log.

Once damage is recorded in the log, the projection must be rebuilt.
"""

import asyncio
import sqlite3
import zlib
from functools import partial

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.model.events import (
    LogDamaged,
    LostTrigger,
    RunFinished,
    RunProgressed,
    TriggersSkipped,
)
from tidegate.store import damage, streams
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_gateway.projection.snapshot import moment

_EVERY_SECONDS = 2.0
# Rows without an ordinal were never read from the trigger stream, only heard of from outcomes.
_STORED = (
    "FROM triggers JOIN queues ON queue = queues.id"
    " WHERE ordinal IS NOT NULL AND seq > queues.purged AND triggers.purged IS NULL"
    " AND written_off IS NULL AND seq NOT IN (SELECT seq FROM erased)"
)
_ROWS = f"SELECT seq, triggers.id, received_at, webhook, subject {_STORED}"
Mark = tuple[str, int, int]
Row = tuple[int, str, float, str | None, str]


def marks(db: sqlite3.Connection) -> list[Mark]:
    return db.execute("SELECT stream, seq, checksum FROM marks").fetchall()


async def cut_short(log: Log, read: list[Mark]) -> dict[str, int]:
    """Counts the events lost from each stream's end, even if new ones took their sequences."""
    missing = {}
    for stream, seq, checksum in read:
        end, entry = await log.end(stream), await log.at(stream, seq)
        if seq > end or (entry and zlib.crc32(entry.data) != checksum):
            missing[stream] = max(seq - end, 1)
    return missing


async def lost_end(log: Log, db: sqlite3.Connection) -> bool:
    missing = await cut_short(log, marks(db))
    for stream, count in missing.items():
        lost = await _last_triggers(log, db) if stream == streams.TRIGGERS else []
        await _record(log, db, stream, max(count, len(lost)), lost)
    if streams.RUNS in missing:
        await _restate(log, db)
    return bool(missing)


async def _restate(log: Log, db: sqlite3.Connection) -> None:
    """Records earlier losses again if their LogDamaged events have been lost in turn."""
    for seq, stream, count, noticed_at in db.execute("SELECT * FROM damages").fetchall():
        entry = await log.at(streams.RUNS, seq)
        event = entry and entry.decode()
        if not (isinstance(event, LogDamaged) and event.noticed_at.timestamp() == noticed_at):
            rows = db.execute("SELECT id, received_at, webhook FROM lost WHERE event = ?", (seq,))
            named = [LostTrigger(row[0], moment(row[1]), row[2]) for row in rows]
            await damage.record(log, stream, count, named)


async def _last_triggers(log: Log, db: sqlite3.Connection) -> list[Row]:
    lost = []
    for row in db.execute(f"{_ROWS} ORDER BY seq DESC"):
        entry = await log.at(streams.TRIGGERS, row[0])
        event = entry and entry.decode_without_body()
        if getattr(event, "trigger_id", None) == row[1]:
            break
        lost.append(row)
    return lost[::-1]


async def until_holes(log: Log, db: sqlite3.Connection) -> None:
    """Returns once triggers are missing. The broker drops a damaged one whenever it reads it."""
    looked_at = 0
    while True:
        state = (await persist("check the log", partial(log.info, streams.TRIGGERS))).state
        if (removed := state.last_seq - state.messages) != looked_at:
            if await persist("check the log", partial(_holes, log, db)):
                return
            looked_at = removed
        await asyncio.sleep(_EVERY_SECONDS)


async def _holes(log: Log, db: sqlite3.Connection) -> bool:
    # Take the end and the counts from one answer if they fit, as new triggers would hide a hole.
    page = await log.info(streams.TRIGGERS, subjects_filter=subjects.ALL_QUEUES)
    end, counts = page.state.last_seq, page.state.subjects
    if page.total > len(counts):
        counts = await log.counts(streams.TRIGGERS, subjects.ALL_QUEUES)
    await _read_up_to(db, end, await log.end(streams.RUNS))
    lost: list[Row] = []
    query = f"SELECT subject, count(*) {_STORED} AND seq <= ? GROUP BY queue"
    for subject, expected in db.execute(query, (end,)).fetchall():
        kind = subjects.queue_kind(subject)
        if kind == "delayed":
            not_due = f"{_ROWS} AND subject = ? AND seq <= ? AND due_at > ?"
            rows = db.execute(not_due, (subject, end, wall_clock.seconds()))
            lost += [row for row in rows if f"{subject}.{row[1]}" not in counts]
        elif kind in ("webhook", "manual", "calls") and counts.get(subject, 0) < expected:
            lost += await _missing(log, db, subject, end)
    if lost:
        await _record(log, db, streams.TRIGGERS, len(lost), lost)
    return bool(lost)


async def _missing(log: Log, db: sqlite3.Connection, subject: str, end: int) -> list[Row]:
    present = {entry.seq async for entry in log.read_all(streams.TRIGGERS, subject)}
    # Retention logs a purge before it purges, so after this wait no purge looks like a loss.
    await _read_up_to(db, end, await log.end(streams.RUNS))
    rows = db.execute(f"{_ROWS} AND subject = ? AND seq <= ? ORDER BY seq", (subject, end))
    return [row for row in rows if row[0] not in present]


async def _read_up_to(db: sqlite3.Connection, triggers: int, runs: int) -> None:
    while db.execute("SELECT triggers < ? OR runs < ? FROM meta", (triggers, runs)).fetchone()[0]:
        await asyncio.sleep(0.05)


async def _record(
    log: Log, db: sqlite3.Connection, stream: str, count: int, lost: list[Row]
) -> None:
    """Records a loss. Triggers that have run are not named, or senders would repeat them."""
    query = "SELECT 1 FROM cycles WHERE seq = ? AND status != 'QUEUED'"
    waiting = {row[1]: row for row in lost if not db.execute(query, row[:1]).fetchone()}
    projected = db.execute("SELECT runs FROM meta").fetchone()[0]
    async for entry in log.read_all(streams.RUNS, subjects.ALL_LANES, projected):
        if isinstance(event := entry.decode(), RunProgressed | RunFinished | TriggersSkipped):
            for outcome in filter(lambda one: one.status.final or one.pause, event.triggers):
                waiting.pop(outcome.id, None)
    named = [LostTrigger(row[1], moment(row[2]), row[3]) for row in waiting.values()]
    await damage.record(log, stream, count, named)
