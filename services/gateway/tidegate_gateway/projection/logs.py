"""Builds the log of a trigger or run from its steps' output and lines about its life cycle."""

import sqlite3
from collections.abc import Sequence
from operator import attrgetter

from tidegate.model.events import Level
from tidegate.replies import LogLine
from tidegate_gateway.projection import courses
from tidegate_gateway.projection.snapshot import Snapshot, moment

# A reply holds at most this many of the latest lines. Each cycle stores up to 10,000.
MAX_LINES = 20_000
_LEVELS: dict[str, Level] = {"ERROR": "ERROR", "WARNING": "WARNING", "CANCELLED": "WARNING"}


def cycle_lines(cycle: sqlite3.Row, trigger_id: str, *, errors: bool = True) -> list[LogLine]:
    flow, status, error = cycle["flow"], cycle["status"], cycle["error"]
    started = "Cycle started" + (f", attempt {cycle['attempt']}" if cycle["attempt"] > 1 else "")
    ended = f"Cycle ended {status}"
    if batch := courses.of(cycle).batch:
        started += f", for the batch that begins with trigger {batch}"
    if pause := courses.of(cycle).pause:
        ended = f"Cycle committed, and paused for {courses.waiting_for(pause)}"
    if error:
        ended = f"Cycle failed: {error}" if errors else "Cycle failed"
    if cycle["retry_at"]:
        ended += f"; retry at {moment(cycle['retry_at']).isoformat(timespec='seconds')}"
    elif cycle["parked"]:
        ended += "; parked"
    if cycle["reason"]:
        message = f"{status}: {cycle['reason']}"
        return [LogLine(moment(cycle["finished_at"]), "WARNING", message, flow, trigger_id)]
    level = _LEVELS.get("ERROR" if error else status, "INFO")
    return [
        LogLine(moment(cycle["started_at"]), "INFO", started, flow, trigger_id),
        LogLine(moment(cycle["finished_at"]), level, ended, flow, trigger_id),
    ]


def output(
    view: Snapshot, condition: str, values: Sequence[object], limit: int = MAX_LINES
) -> list[LogLine]:
    rows = view.db.execute(
        "SELECT time, level, message, flow, triggers.id, step FROM lines"
        f" LEFT JOIN triggers USING (seq) WHERE {condition} ORDER BY lines.rowid DESC LIMIT ?",
        (*values, limit),
    ).fetchall()
    return [LogLine(moment(row[0]), *row[1:]) for row in reversed(rows)]


def in_order(lines: list[LogLine]) -> list[LogLine]:
    return sorted(lines, key=attrgetter("time"))
