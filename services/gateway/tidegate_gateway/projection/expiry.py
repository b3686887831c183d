"""Removes from the tables what a rebuild from the purged log would not have."""

import sqlite3

_UNKNOWN_TO_HISTORY = (
    "written_off IS NULL AND NOT EXISTS (SELECT 1 FROM cycles WHERE cycles.seq = triggers.seq)"
    " AND NOT EXISTS (SELECT 1 FROM erased WHERE erased.seq = triggers.seq)"
)
# The copy of a parked or paused trigger keeps its labels.
_HAS_NO_COPY = (
    "NOT EXISTS (SELECT 1 FROM triggers AS leg CROSS JOIN cycles USING (seq)"
    " CROSS JOIN runs ON run = runs.seq WHERE leg.id = triggers.id AND (parked = 1 OR EXISTS"
    " (SELECT 1 FROM pauses WHERE pauses.flow_id = runs.flow_id AND pauses.seq = leg.seq)))"
)
_LABELS_OF = (
    "DELETE FROM labels WHERE seq IN (SELECT seq FROM triggers CROSS JOIN labels USING (seq)"
)
_EXPIRED_RUNS = "SELECT seq FROM runs WHERE seq <= :until AND last <= :until"


def payloads(db: sqlite3.Connection, purged: dict[int, int]) -> None:
    for queue, until in purged.items():
        newly = (
            "queue = :queue AND seq <= :until"
            " AND seq > (SELECT purged FROM queues WHERE id = :queue)"
        )
        values = {"queue": queue, "until": until}
        db.execute(f"{_LABELS_OF} WHERE {newly} AND {_HAS_NO_COPY})", values)
        db.execute(f"DELETE FROM triggers WHERE {newly} AND {_UNKNOWN_TO_HISTORY}", values)
        db.execute("UPDATE queues SET purged = max(purged, ?) WHERE id = ?", (until, queue))


def single_payloads(db: sqlite3.Connection, seqs: list[int]) -> None:
    rows = [(seq,) for seq in seqs]
    db.executemany(f"{_LABELS_OF} WHERE seq = ? AND {_HAS_NO_COPY})", rows)
    db.executemany(f"DELETE FROM triggers WHERE seq = ? AND {_UNKNOWN_TO_HISTORY}", rows)
    db.executemany("UPDATE triggers SET purged = 1 WHERE seq = ?", rows)


def history(db: sqlite3.Connection, until: int) -> None:
    bound = {"until": until}
    counted = db.execute(
        "SELECT count(*), flow_id, cycles.status FROM runs JOIN cycles ON run = runs.seq"
        " WHERE runs.seq <= :until AND last <= :until AND parked >= 0 GROUP BY 2, 3",
        bound,
    )
    db.executemany(
        "UPDATE counts SET count = count - ? WHERE flow_id = ? AND status = ?", counted.fetchall()
    )
    # DELETE ... RETURNING would do this at once, but the SQLite of Debian 11 and RHEL 9 lacks it.
    expired = f"FROM cycles WHERE run IN ({_EXPIRED_RUNS})"
    touched = db.execute(f"SELECT seq {expired}", bound).fetchall()
    db.execute(f"DELETE {expired}", bound)
    query = "SELECT seq FROM triggers WHERE written_off <= :until"
    written_off = db.execute(query, bound).fetchall()
    db.execute("UPDATE triggers SET written_off = NULL WHERE written_off <= :until", bound)
    erased = db.execute("SELECT seq FROM erased WHERE event <= :until", bound).fetchall()
    db.execute("DELETE FROM erased WHERE event <= :until", bound)
    db.executemany("UPDATE triggers SET purged = 1 WHERE seq = ?", erased)
    gone = [*written_off, *erased]
    db.executemany(f"DELETE FROM triggers WHERE seq = ? AND {_UNKNOWN_TO_HISTORY}", gone)
    if db.execute("DELETE FROM acts WHERE seq <= :until", bound).rowcount:
        db.execute("DELETE FROM acted_on WHERE act <= :until", bound)
    db.executemany(
        f"DELETE FROM triggers WHERE seq = ? AND {_UNKNOWN_TO_HISTORY}"
        " AND (purged OR seq <= (SELECT queues.purged FROM queues WHERE queues.id = queue))",
        touched,
    )
    db.execute(f"DELETE FROM runs WHERE seq IN ({_EXPIRED_RUNS})", bound)
    for table in ("damages", "lost", "hidden_errors"):
        db.execute(f"DELETE FROM {table} WHERE event <= :until", bound)
    for table in ("lines", "results"):
        query = f"SELECT rowid FROM {table} WHERE event > :until ORDER BY rowid LIMIT 1"
        first_kept = db.execute(query, bound).fetchone()
        db.execute(f"DELETE FROM {table} WHERE rowid < ?", first_kept or (2**62,))
