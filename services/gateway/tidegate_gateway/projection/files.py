"""Opens the projection's SQLite file, and creates it anew if it does not match the log."""

import contextlib
import sqlite3
from pathlib import Path

from tidegate.basics.errors import CannotStart
from tidegate_gateway.projection import schema


def remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _create(path: Path, log_id: str) -> None:
    """Builds the file aside and moves it into place, so no reader sees it without its tables."""
    draft = path.with_suffix(".new")
    remove(draft)
    db = sqlite3.connect(draft)
    db.executescript(f"{schema.TABLES} PRAGMA user_version = {schema.FORMAT};")
    with db:
        db.execute("INSERT INTO meta VALUES (?, 0, 0, 0, 0)", (log_id,))
    db.execute("PRAGMA journal_mode = WAL")
    db.close()
    remove(path)
    draft.replace(path)


def open_if_of(path: Path, log_id: str) -> sqlite3.Connection | None:
    """Opens the file only if it was projected from this log and has the current format."""
    if not path.exists():
        return None
    db = sqlite3.connect(path)
    try:
        found = db.execute("SELECT user_version, log_id FROM pragma_user_version, meta").fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise
        found = None
    if found == (schema.FORMAT, log_id):
        return db
    db.close()
    return None


def open_for_writing(path: Path, log_id: str) -> sqlite3.Connection:
    if (db := open_if_of(path, log_id)) is None:
        _create(path, log_id)
        db = sqlite3.connect(path)
    # A power cut may lose the last transactions, which the log then supplies again.
    db.executescript("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 4000;")
    return db


def is_damage(error: sqlite3.DatabaseError) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def check_sqlite() -> None:
    """Upserts and JSON functions are the newest features that the projection needs."""
    try:
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            db.execute("CREATE TABLE t (n PRIMARY KEY)")
            db.execute("INSERT INTO t VALUES (json('1')) ON CONFLICT (n) DO NOTHING")
    except sqlite3.OperationalError:
        raise CannotStart(
            f"this Python has SQLite {sqlite3.sqlite_version}, and the gateway needs 3.24 or later "
            "with its JSON functions"
        ) from None
