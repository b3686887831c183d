"""Takes what erased triggers leave behind out of the tables, and then out of the file."""

import sqlite3

from tidegate.model.events import TriggersErased
from tidegate_gateway.projection import causes

ERROR = "failed; the message has been erased"
_LISTED = "IN (SELECT value FROM json_each(?))"


def hide(db: sqlite3.Connection, seq: int, event: TriggersErased) -> None:
    own = [one.facts.seq for one in event.triggers]
    db.executemany("INSERT OR IGNORE INTO erased VALUES (?,?)", [(one, seq) for one in own])
    listed = (str(own),)
    for table in ("labels", "lines", "results"):
        db.execute(f"DELETE FROM {table} WHERE seq {_LISTED}", listed)
    _hide_errors(db, seq, f"seq {_LISTED}", listed)
    for batch in event.batches:
        for table in ("lines", "results"):
            query = f"DELETE FROM {table} WHERE run_id = ? AND seq = ?"
            db.execute(query, (batch.run_id, batch.seq))
        of_batch = "run = (SELECT seq FROM runs WHERE id = ?) AND instr(course, ?)"
        _hide_errors(db, seq, of_batch, (batch.run_id, batch.trigger_id.encode()))


def _hide_errors(
    db: sqlite3.Connection, event: int, which: str, values: tuple[object, ...]
) -> None:
    failed = f"FROM cycles WHERE {which} AND error IS NOT NULL"
    db.execute(f"INSERT OR REPLACE INTO hidden_errors SELECT seq, ? {failed}", (event, *values))
    query = f"UPDATE runs SET error = ? WHERE error IS NOT NULL AND seq IN (SELECT run {failed})"
    db.execute(query, (ERROR, *values))
    query = f"UPDATE cycles SET error = ?, cause = ? WHERE {which} AND error IS NOT NULL"
    db.execute(query, (ERROR, causes.of(ERROR), *values))


def any_hidden(db: sqlite3.Connection, seqs: list[int]) -> bool:
    query = f"SELECT 1 FROM hidden_errors WHERE seq {_LISTED}"
    return bool(db.execute(query, (str(seqs),)).fetchone())


def sweep(db: sqlite3.Connection) -> None:
    """Deleted rows can leave copies in any page and in the WAL, so the file is written anew."""
    db.execute("VACUUM")
    while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        pass
    with db:
        db.execute("UPDATE meta SET swept = erased")
