"""Keeps each lane's state, unfinished keys and cycles in progress in the tables."""

import sqlite3

import msgspec

from tidegate.model.events import LaneEvent, RunEvent


def note(db: sqlite3.Connection, event: LaneEvent) -> None:
    flow_id, state = event.flow_id, msgspec.json.encode(event.state)
    db.execute("INSERT OR REPLACE INTO lanes VALUES (?,?,?)", (flow_id, event.lane_number, state))
    if isinstance(event, RunEvent) and (seqs := event.running):
        row = (flow_id, event.run_id, event.queue, min(seqs), max(seqs), str(seqs))
        db.execute("INSERT OR REPLACE INTO running VALUES (?,?,?,?,?,?)", row)
    elif isinstance(event, RunEvent):
        db.execute("DELETE FROM running WHERE flow_id = ? AND run_id = ?", (flow_id, event.run_id))
    for queue, changed in event.changes.keys.items() if event.changes else ():
        freed, rows = [], []
        for name, entry in changed.items():
            if entry is None:
                freed.append((flow_id, queue, name))
                continue
            failure = entry.failure
            flags = (failure.held, failure.retry_at is not None) if failure else (False, False)
            stored = failure and msgspec.json.encode(failure)
            rows.append((flow_id, queue, name, entry.seq, entry.last, entry.count, stored, *flags))
        db.executemany("DELETE FROM unfinished WHERE flow_id = ? AND queue = ? AND name = ?", freed)
        db.executemany("INSERT OR REPLACE INTO unfinished VALUES (?,?,?,?,?,?,?,?,?)", rows)
