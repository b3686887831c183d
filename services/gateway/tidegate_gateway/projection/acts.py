"""Keeps and lists what people have done."""

import sqlite3

from tidegate.model.events import Acted
from tidegate.replies import Act, Page
from tidegate_gateway.projection.snapshot import Snapshot, moment

_COLUMNS = "time, who, action, flow, target, count, trigger_id"


def note(db: sqlite3.Connection, seq: int, act: Acted) -> None:
    ids = act.trigger_ids
    facts = (act.acted_at.timestamp(), act.by, act.action, act.flow, act.target)
    row = (seq, *facts, len(ids), next(iter(ids), None))
    db.execute("INSERT INTO acts VALUES (?,?,?,?,?,?,?,?)", row)
    db.executemany("INSERT OR IGNORE INTO acted_on VALUES (?,?)", [(one, seq) for one in ids])


def search(view: Snapshot, by: str | None, flow: str | None, before: int, limit: int) -> Page[Act]:
    rows = view.db.execute(
        f"SELECT seq, {_COLUMNS} FROM acts WHERE seq < :before AND (:by IS NULL OR who = :by)"
        " AND (:flow IS NULL OR flow = :flow) ORDER BY seq DESC LIMIT :limit",
        {"before": before, "by": by, "flow": flow, "limit": limit + 1},
    ).fetchall()
    cursor = str(rows[limit - 1]["seq"]) if len(rows) > limit else None
    return Page([_act(row) for row in rows[:limit]], cursor)


def on(view: Snapshot, trigger_id: str) -> list[Act]:
    """Returns them oldest first."""
    query = f"SELECT seq, {_COLUMNS} FROM acted_on JOIN acts ON seq = act WHERE id = ? ORDER BY seq"
    return list(map(_act, view.db.execute(query, (trigger_id,))))


def _act(row: sqlite3.Row) -> Act:
    return Act(moment(row["time"]), *row[2:])
