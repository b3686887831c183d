"""Builds the log of a trigger or run from its steps' output and lines about its life cycle."""

import sqlite3
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from tidegate.model.events import Level
from tidegate.replies import LogLine
from tidegate_gateway.projection import courses
from tidegate_gateway.projection.snapshot import Snapshot, moment

# A reply holds at most this many of the latest lines. Each cycle stores up to 10,000.
MAX_LINES = 20_000
_LEVELS: dict[str, Level] = {"ERROR": "ERROR", "WARNING": "WARNING", "CANCELLED": "WARNING"}
# A page shares this many lines among the steps that it shows, but gives each at least a few.
_ON_A_PAGE, _OF_A_STEP = 400, 8


class Excerpt(NamedTuple):
    """Holds the first and the last lines that one step wrote in one cycle."""

    head: list[LogLine]
    left_out: int
    tail: list[LogLine]


# This maps a run's id and a trigger's sequence to that cycle's output, by the step's number.
Excerpts = dict[tuple[str, int], dict[int | None, Excerpt]]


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


def excerpts(view: Snapshot, condition: str, values: Sequence[object]) -> Excerpts:
    steps = view.db.execute(
        "SELECT count(*), run_id, seq, step, min(rowid), max(rowid) FROM lines"
        f" WHERE {condition} GROUP BY run_id, seq, step",
        values,
    ).fetchall()

    def lines(place: list[object], order: str, limit: int) -> list[LogLine]:
        rows = view.db.execute(
            "SELECT time, level, message FROM lines INDEXED BY lines_by_trigger"
            " WHERE run_id = ? AND seq = ? AND step IS ? AND rowid BETWEEN ? AND ?"
            f" ORDER BY rowid {order} LIMIT ?",
            (*place, limit),
        )
        return [LogLine(moment(time), level, message) for time, level, message in rows]

    found, room = Excerpts(), _ON_A_PAGE
    # The short ones come first, so that the long ones get the room that those leave.
    for done, (count, *place) in enumerate(sorted(steps, key=lambda step: step[0])):
        shown = min(count, max(room // (len(steps) - done), _OF_A_STEP))
        room -= shown
        first = shown if shown == count else shown // 4
        head, tail = lines(place, "ASC", first), lines(place, "DESC", shown - first)
        run_id, seq, step, *_ = place
        found.setdefault((run_id, seq), {})[step] = Excerpt(head, count - shown, tail[::-1])
    return found


def in_order(lines: list[LogLine]) -> list[LogLine]:
    return sorted(lines, key=attrgetter("time"))
