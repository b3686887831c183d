"""Takes what erased triggers leave behind out of the tables, and then out of the file."""

import sqlite3

from tidegate.model.events import TriggersErased

ERROR = "failed; the message has been erased"
_LISTED = "IN (SELECT value FROM json_each(?))"


def hide(db: sqlite3.Connection, seq: int, event: TriggersErased) -> None:
    own = [one.facts.seq for one in event.triggers]
    db.executemany("INSERT OR IGNORE INTO erased VALUES (?,?)", [(one, seq) for one in own])
    listed, shared = (str(own),), (str([*own, *event.batches]),)
    db.execute(f"DELETE FROM labels WHERE seq {_LISTED}", listed)
    for table in ("lines", "results"):
        db.execute(f"DELETE FROM {table} WHERE seq {_LISTED}", shared)
    for cycle in db.execute(f"SELECT run FROM cycles WHERE seq {_LISTED}", listed).fetchall():
        db.execute("UPDATE runs SET error = ? WHERE seq = ? AND error IS NOT NULL", (ERROR, *cycle))
    query = f"UPDATE cycles SET error = ?, cause = '' WHERE seq {_LISTED} AND error IS NOT NULL"
    db.execute(query, (ERROR, *listed))


def any_among(db: sqlite3.Connection, seqs: list[int]) -> bool:
    return bool(db.execute(f"SELECT 1 FROM erased WHERE seq {_LISTED}", (str(seqs),)).fetchone())


def sweep(db: sqlite3.Connection) -> None:
    """Deleted rows can leave copies in any page and in the WAL, so the file is written anew."""
    erased, swept = db.execute("SELECT erased, swept FROM meta").fetchone()
    if erased > swept:
        db.execute("VACUUM")
        while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            pass
        with db:
            db.execute("UPDATE meta SET swept = ?", (erased,))
