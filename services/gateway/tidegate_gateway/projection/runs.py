"""Reads the status of runs from the projection."""

import json
import sqlite3
from collections.abc import Collection

from msgspec.structs import asdict

from tidegate.basics.statuses import Status
from tidegate.replies import CycleStatus, LogLine, Page, RunDetail, RunStatus
from tidegate_gateway.projection import courses, logs
from tidegate_gateway.projection.snapshot import Snapshot, moment


def status_condition(status: Status) -> str:
    """Spells the condition so that SQLite uses the partial index, which leaves out SUCCESS."""
    rare = "" if status is Status.SUCCESS else " AND status != 'SUCCESS'"
    return f"status = '{status}'{rare}"


def search(
    view: Snapshot, flows: Collection[str] | None, status: Status | None, before: int, limit: int
) -> Page[RunStatus]:
    conditions = ["seq < :before", "id IS NOT NULL" if flows else "+id IS NOT NULL"]
    if flows is not None:
        listed = "flow IN (SELECT value FROM json_each(:flows))"
        conditions.append("flow = :flow" if len(flows) == 1 else listed)
    conditions += [status_condition(status)] if status else []
    query = f"SELECT * FROM runs WHERE {' AND '.join(conditions)} ORDER BY seq DESC LIMIT :limit"
    names = list(flows or ())
    values = {"before": before, "flow": next(iter(names), None), "flows": json.dumps(names)}
    rows = view.db.execute(query, values | {"limit": limit + 1}).fetchall()
    cursor = str(rows[limit - 1]["seq"]) if len(rows) > limit else None
    return Page([_status(row) for row in rows[:limit]], cursor)


def status(view: Snapshot, run_id: str) -> RunStatus | None:
    row = view.db.execute("SELECT * FROM runs WHERE id = ?", (run_id,)).fetchone()
    return _status(row) if row else None


def in_progress(view: Snapshot, run_id: str) -> list[str]:
    """Returns the ids of the triggers whose cycles the run has in progress."""
    return [row["id"] for row in triggers_in_progress(view, run_id)]


def triggers_in_progress(view: Snapshot, run_id: str) -> list[sqlite3.Row]:
    return view.db.execute(
        "SELECT triggers.* FROM runs CROSS JOIN running"
        " ON running.flow_id = runs.flow_id AND run_id = runs.id"
        " CROSS JOIN json_each(seqs) CROSS JOIN triggers ON triggers.seq = value WHERE runs.id = ?",
        (run_id,),
    ).fetchall()


def outcome(view: Snapshot, run_id: str, trigger_id: str) -> Status | None:
    """Returns how the trigger's cycle in this run ended, or None if it has not ended."""
    row = view.db.execute(
        "SELECT status, error FROM cycles WHERE run = (SELECT seq FROM runs WHERE id = ?)"
        " AND seq IN (SELECT seq FROM triggers WHERE id = ?) ORDER BY seq DESC",
        (run_id, trigger_id),
    ).fetchone()
    return (Status.ERROR if row["error"] else Status(row["status"])) if row else None


def detail(view: Snapshot, known: RunStatus, *, output: bool = True) -> RunDetail:
    run_id = known.id
    run = status(view, run_id) or known
    cycles = view.db.execute(
        "SELECT cycles.*, triggers.id FROM cycles JOIN triggers USING (seq)"
        " WHERE run = (SELECT seq FROM runs WHERE id = ?) ORDER BY seq",
        (run_id,),
    ).fetchall()
    lines = [LogLine(run.started_at, "INFO", "Run started", run.flow)]
    for cycle in cycles:
        if courses.of(cycle).batch in (None, cycle["id"]):
            lines += logs.cycle_lines(cycle, cycle["id"])
    lines += logs.output(view, "run_id = ?", [run_id]) if output else ()
    if run.finished_at:
        ended = f"Run ended {run.status}" + (f": {run.reason}" if run.reason else "")
        lines.append(LogLine(run.finished_at, "INFO", ended, run.flow))
    labels = view.db.execute("SELECT steps FROM runs WHERE id = ?", (run_id,)).fetchone()
    steps = json.loads(labels[0]) if labels and output else []
    triggers = list(map(_cycle, cycles))
    return RunDetail(**asdict(run), steps=steps, triggers=triggers, log=logs.in_order(lines))


def _status(row: sqlite3.Row) -> RunStatus:
    return RunStatus(
        id=row["id"],
        flow=row["flow"],
        status=Status(row["status"]),
        kind=row["kind"],
        cycles=row["cycles"],
        started_at=moment(row["started_at"]),
        finished_at=row["finished_at"] and moment(row["finished_at"]),
        error=row["error"],
        reason=row["reason"],
    )


def _cycle(row: sqlite3.Row) -> CycleStatus:
    return CycleStatus(
        id=row["id"],
        status=Status(row["status"]),
        attempt=row["attempt"],
        started_at=moment(row["started_at"]),
        finished_at=moment(row["finished_at"]),
        error=row["error"],
        steps=json.loads(row["steps"]),
        batch=courses.of(row).batch,
    )
