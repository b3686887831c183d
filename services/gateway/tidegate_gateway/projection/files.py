"""Makes the projection's file, or finds that the one there fits the log."""

import sqlite3
from pathlib import Path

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


def open_for_writing(path: Path, log_id: str, ends: tuple[int, int]) -> sqlite3.Connection:
    if not _fits(path, log_id, ends):
        _create(path, log_id)
    db = sqlite3.connect(path)
    # A power cut may lose the last transactions, which the log then supplies again.
    db.executescript("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 4000;")
    return db
