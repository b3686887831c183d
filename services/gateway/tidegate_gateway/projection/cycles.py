"""Describes cycles for people, also those in progress: each step with its time and its output."""

import json
import sqlite3
from datetime import datetime
from typing import NamedTuple

from tidegate.basics import wall_clock
from tidegate.basics.statuses import Status
from tidegate.model.events import Pause
from tidegate_gateway.projection import courses, logs, runs
from tidegate_gateway.projection.logs import Excerpt, Excerpts
from tidegate_gateway.projection.snapshot import Snapshot, moment

# A step in progress is marked once it has written nothing for this many seconds.
_SILENCE = 10
_OF_RUN = (
    "SELECT cycles.*, triggers.id, runs.id AS run_id, runs.steps AS labels FROM runs"
    " CROSS JOIN cycles ON run = runs.seq CROSS JOIN triggers ON triggers.seq = cycles.seq"
    " WHERE runs.id = ?"
)


class Step(NamedTuple):
    name: str
    # This is a StepWay, "running", "silent" or "did not run". It is empty if nothing is known.
    way: str
    milliseconds: float | None
    output: Excerpt | None


class Cycle(NamedTuple):
    # A batch has several, and the first of them has the output.
    trigger_ids: list[str]
    flow: str
    run_id: str | None
    status: Status
    # While the cycle is in progress, its start is an estimate and it has no end.
    started_at: datetime
    finished_at: datetime | None
    steps: list[Step]
    # This was written outside any step.
    output: Excerpt | None
    # This is 0 if it was cut off, since that uses up no attempt.
    attempt: int = 1
    error: str | None = None
    reason: str | None = None
    is_batch: bool = False
    parked: bool = False
    retry_at: datetime | None = None
    pause: Pause | None = None


def of_run(view: Snapshot, run_id: str) -> list[Cycle]:
    """Returns those that have ended, and then those in progress."""
    output, batches = logs.excerpts(view, "run_id = ?", [run_id]), dict[str, list[sqlite3.Row]]()
    for row in view.db.execute(f"{_OF_RUN} ORDER BY cycles.seq", (run_id,)):
        batches.setdefault(courses.of(row).batch or row["id"], []).append(row)
    over = [ended(rows[0], [row["id"] for row in rows], output) for rows in batches.values()]
    for key in output.keys() - {(run_id, rows[0]["seq"]) for rows in batches.values()}:
        over += filter(None, [cut_off(view, *key, output)])
    return over + [running(view, run_id, rows, output) for rows in members_running(view, run_id)]


def first_of_batch(view: Snapshot, row: sqlite3.Row) -> sqlite3.Row:
    """Returns the row that has the times, the output and the whole error of this row's cycle."""
    if (first := courses.of(row).batch) is None:
        return row
    query = f"{_OF_RUN} AND cycles.seq IN (SELECT seq FROM triggers WHERE id = ?)"
    return view.db.execute(query, (row["run_id"], first)).fetchone() or row


def ended(row: sqlite3.Row, trigger_ids: list[str], excerpts: Excerpts) -> Cycle:
    attempt, course = courses.attempt(row), courses.of(row)
    output = excerpts.get((row["run_id"], row["seq"]), {})
    steps = [
        Step(step.name, step.way, step.milliseconds, output.get(number))
        for number, step in enumerate(attempt.steps, 1)
    ]
    # A worker that was killed has reported no times, so it is not known how far it got.
    rest = "did not run" if steps else ""
    names = [] if course.pause or row["reason"] else json.loads(row["labels"] or "[]")
    for number, name in list(enumerate(names, 1))[len(steps) :]:
        steps.append(Step(name, rest, None, output.get(number)))
    return Cycle(
        *(trigger_ids, attempt.flow, attempt.run_id, attempt.status),
        *(attempt.started_at, attempt.finished_at, steps, output.get(None)),
        attempt=attempt.attempt,
        error=attempt.error,
        reason=row["reason"],
        is_batch=course.batch is not None,
        parked=bool(row["parked"]),
        retry_at=row["retry_at"] and moment(row["retry_at"]),
        pause=course.pause,
    )


def cut_off(view: Snapshot, run_id: str, seq: int, excerpts: Excerpts) -> Cycle | None:
    """A crash or a shutdown leaves a cycle no outcome, but its output may tell what happened."""
    row = view.db.execute(
        "SELECT triggers.id, flow, steps, runs.reason, finished_at FROM runs CROSS JOIN triggers"
        " WHERE runs.id = ? AND triggers.seq = ? AND finished_at IS NOT NULL AND NOT EXISTS"
        " (SELECT 1 FROM cycles WHERE run = runs.seq AND cycles.seq = triggers.seq)",
        (run_id, seq),
    ).fetchone()
    if row is None:
        return None
    output, names = excerpts[run_id, seq], enumerate(json.loads(row["steps"]), 1)
    steps = [Step(name, "", None, output.get(number)) for number, name in names]
    times = (min(_times(output)), moment(row["finished_at"]))
    facts = ([row["id"]], row["flow"], run_id, Status.CANCELLED, *times, steps, output.get(None))
    return Cycle(*facts, attempt=0, reason=row["reason"])


def _times(output: dict[int | None, Excerpt]) -> list[datetime]:
    return [line.time for one in output.values() for line in (*one.head, *one.tail)]


def members_running(view: Snapshot, run_id: str) -> list[list[sqlite3.Row]]:
    """Returns the triggers of each cycle that the run has in progress."""
    run, members = runs.status(view, run_id), dict[object, list[sqlite3.Row]]()
    flow = view.catalog.flows.get(run.flow) if run else None
    by = "key" if flow and flow.definition.batch else "seq"
    for row in sorted(runs.triggers_in_progress(view, run_id), key=lambda row: row["seq"]):
        members.setdefault(row[by], []).append(row)
    return list(members.values())


def running(view: Snapshot, run_id: str, members: list[sqlite3.Row], excerpts: Excerpts) -> Cycle:
    """Neither a cycle's start nor its step is stored before it ends, so its output has to tell."""
    flow, labels, started_at, latest_end = view.db.execute(
        "SELECT flow, steps, started_at, (SELECT max(finished_at) FROM cycles WHERE run = runs.seq)"
        " FROM runs WHERE id = ?",
        (run_id,),
    ).fetchone()
    ready_at = members[-1]["due_at" if members[-1]["leg"] else "received_at"]
    output = excerpts.get((run_id, members[0]["seq"]), {})
    times = _times(output)
    began = min([moment(max(started_at, ready_at, latest_end or 0)), *times])
    silence = (wall_clock.now() - max([began, *times])).total_seconds()
    current, steps = max(filter(None, output), default=1), []
    for number, name in enumerate(json.loads(labels), 1):
        step = Step(name, "", None, output.get(number))
        if number == current and silence >= _SILENCE:
            step = step._replace(way="silent", milliseconds=1000 * silence)
        elif number == current:
            step = step._replace(way="running")
        steps.append(step)
    ids = [row["id"] for row in members]
    facts = (ids, flow, run_id, Status.RUNNING, began, None, steps, output.get(None))
    return Cycle(*facts, is_batch=len(ids) > 1)
