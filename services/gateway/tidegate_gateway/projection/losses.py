"""Reads the losses of the broker that LogDamaged events have recorded."""

from datetime import datetime
from typing import NamedTuple

from tidegate.store import streams
from tidegate_gateway.projection.snapshot import Snapshot, moment

_NEVER_RAN = (
    "FROM lost WHERE NOT EXISTS (SELECT 1 FROM triggers JOIN cycles USING (seq)"
    " WHERE triggers.id = lost.id AND status != 'QUEUED')"
)


class Loss(NamedTuple):
    stream: str
    events: int
    noticed_at: datetime
    # These are the ids of the lost triggers that no flow had finished, oldest first.
    unfinished: list[str]


def since(view: Snapshot, start: datetime) -> list[Loss]:
    """Several processes may record one loss, so each stream's largest stands for all."""
    rows = view.db.execute(
        "SELECT stream, max(count), max(noticed_at), min(event) FROM damages"
        " WHERE noticed_at > ? GROUP BY stream",
        (start.timestamp(),),
    ).fetchall()
    found = []
    for stream, count, noticed_at, first in rows:
        ids = view.db.execute(f"SELECT id {_NEVER_RAN} AND event >= ? ORDER BY id", (first,))
        unfinished = [row[0] for row in ids] if stream == streams.TRIGGERS else []
        found.append(Loss(stream, max(count, len(unfinished)), moment(noticed_at), unfinished))
    return found


def is_lost(view: Snapshot, trigger_id: str) -> bool:
    return bool(view.db.execute("SELECT 1 FROM lost WHERE id = ?", (trigger_id,)).fetchone())
