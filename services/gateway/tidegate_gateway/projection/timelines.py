"""Puts all that has happened to one trigger in the order of time."""

import json
import sqlite3
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

from tidegate.basics import wall_clock
from tidegate.basics.ranges import END
from tidegate.basics.statuses import Status
from tidegate.model.outcomes import DISCARDED
from tidegate.replies import Act, TriggerDetail, TriggerStatus
from tidegate_gateway.projection import acts, courses, cycles, logs, triggers
from tidegate_gateway.projection.cycles import Cycle
from tidegate_gateway.projection.snapshot import Snapshot, moment
from tidegate_gateway.projection.triggers import Found

_ATTEMPTS_OF_A_FLOW = 20
_MOST_EMITTED = 20
_ACTS_READ = 200
# An act is stored just after it is done, so a quick cycle can be over by then.
_ACT_DELAY = timedelta(seconds=1)


class Wait(NamedTuple):
    """Says how long a trigger waited before an attempt, and what had come before that."""

    milliseconds: float
    after: Literal["arrival", "failure", "pause"]


class Entry(NamedTuple):
    time: datetime
    kind: Literal["attempt", "earlier", "skipped", "woken", "emitted", "alarm", "replay", "act"]
    flow: str | None = None
    cycle: Cycle | None = None
    wait: Wait | None = None
    act: Act | None = None
    # These are the other triggers that it is about.
    others: list[TriggerStatus] = []
    # This many attempts or events are left out.
    more: int = 0
    reason: str | None = None


def of(view: Snapshot, trigger: TriggerDetail) -> list[Entry]:
    """Leaves out its arrival, and what it waits for now, since its status has those."""
    if (found := triggers.by_id(view, trigger.id, count_ahead=False)) is None:
        return []
    entries = [*_attempts(view, found), *_caused(view, trigger.id)]
    entries += (Entry(act.time, "act", act=act) for act in (*trigger.acts, *_switches(view, found)))
    for row in found.rows:
        if row["leg"]:
            flow = view.catalog.flows_by_id.get(row["only_for"])
            entries.append(Entry(moment(row["due_at"]), "woken", flow.name if flow else None))
    for replay in triggers.statuses(view, [one.id for one in trigger.replays]):
        entries.append(Entry(replay.received_at, "replay", others=[replay]))
    return sorted(entries, key=attrgetter("time"))


def replayer(view: Snapshot, replay: TriggerStatus) -> str | None:
    """The act names the original, and is stored just after the replay."""
    later = (a for a in acts.on(view, replay.replay_of or "") if a.time >= replay.received_at)
    return next((act.by for act in later if act.action == "replay"), None)


def _attempts(view: Snapshot, found: Found) -> Iterator[Entry]:
    by_flow: dict[str, list[sqlite3.Row]] = {run.flow: [] for run in found.status.runs}
    for row in found.distinct_cycles:
        if not row["reason"]:
            by_flow.setdefault(row["flow"], []).append(row)
        # A replay that ends the parking has an entry of its own.
        elif row["status"] != Status.ERROR:
            yield Entry(_skipped_at(view, found, row), "skipped", row["flow"], reason=row["reason"])
    shown = {
        flow: [cycles.first_of_batch(view, row) for row in rows[-_ATTEMPTS_OF_A_FLOW:]]
        for flow, rows in by_flow.items()
    }
    running = dict(_in_progress(view, found))
    seqs = [row["seq"] for rows in shown.values() for row in rows]
    seqs += (members[0]["seq"] for members in running.values())
    listed = "seq IN (SELECT value FROM json_each(?))"
    hidden = [row["run_id"] for rows in by_flow.values() for row in rows[:-_ATTEMPTS_OF_A_FLOW]]
    listed += " AND run_id NOT IN (SELECT value FROM json_each(?))"
    values = [json.dumps(seqs + found.seqs), json.dumps(list(filter(None, hidden)))]
    output = logs.excerpts(view, listed, values)
    for run_id, seq in output:
        if seq in found.seqs and (cut := cycles.cut_off(view, run_id, seq, output)):
            yield Entry(cut.started_at, "attempt", cut.flow, cut, Wait(0, "arrival"))
    for flow, rows in by_flow.items():
        told = [
            cycles.ended(row, [courses.of(row).batch or found.status.id], output)
            for row in shown[flow]
        ]
        for run in found.status.runs:
            if run.flow == flow and run.run_id in running:
                cycle = cycles.running(view, run.run_id, running[run.run_id], output)
                told.append(cycle._replace(attempt=run.attempts))
        if earlier := len(rows) - len(shown[flow]):
            yield Entry(moment(rows[0]["started_at"]), "earlier", flow, more=earlier)
        for number, cycle in enumerate(told, earlier):
            wait = _wait(found.status, rows[number - 1] if number else None, cycle)
            yield Entry(cycle.started_at, "attempt", flow, cycle, wait)


def _in_progress(view: Snapshot, found: Found) -> Iterator[tuple[str, list[sqlite3.Row]]]:
    for run in found.status.runs:
        if run.status is Status.RUNNING and run.run_id:
            for members in cycles.members_running(view, run.run_id):
                if any(row["id"] == found.status.id for row in members):
                    yield run.run_id, members


def _wait(trigger: TriggerStatus, before: sqlite3.Row | None, cycle: Cycle) -> Wait:
    since = moment(before["finished_at"]) if before else trigger.received_at
    waited = max(1000 * (cycle.started_at - since).total_seconds(), 0)
    if before is None:
        return Wait(waited, "arrival")
    return Wait(waited, "pause" if courses.of(before).pause else "failure")


def _caused(view: Snapshot, trigger_id: str) -> Iterator[Entry]:
    query = "SELECT id FROM triggers WHERE caused_by = ? AND leg = 0 AND kind = ? ORDER BY seq"
    ids = [row[0] for row in view.db.execute(query, (trigger_id, "topic"))]
    if events := triggers.statuses(view, ids[:_MOST_EMITTED]):
        yield Entry(events[0].received_at, "emitted", others=events, more=len(ids) - len(events))
    ids = [row[0] for row in view.db.execute(query, (trigger_id, "alarm"))]
    for alarm in triggers.statuses(view, ids[-_MOST_EMITTED:]):
        yield Entry(alarm.received_at, "alarm", others=[alarm])


def _switches(view: Snapshot, found: Found) -> list[Act]:
    """Returns who switched its flows off or on while it waited for them."""
    trigger, last, until = found.status, END, wall_clock.now()
    if trigger.status.final:
        if not found.cycles:
            return []
        until = moment(max(cycle["finished_at"] for cycle in found.cycles)) + _ACT_DELAY
        # Acts and runs are numbered in one stream, so this finds the place without an index.
        query = "SELECT coalesce(min(seq), ?) FROM acts WHERE seq > ?"
        run = max(cycle["run"] for cycle in found.cycles)
        last = view.db.execute(query, (END, run)).fetchone()[0]
    latest = acts.search(view, None, None, min(last + 1, END), _ACTS_READ).items
    flows = {run.flow for run in trigger.runs}
    return [
        act
        for act in takewhile(lambda act: act.time >= trigger.received_at, latest)
        if act.action in ("activate", "deactivate") and act.flow in flows and act.time <= until
    ]


def _skipped_at(view: Snapshot, found: Found, cycle: sqlite3.Row) -> datetime:
    """What is written off after a discard has only the time of its arrival."""
    done = acts.on(view, found.status.id) if cycle["reason"] == DISCARDED else []
    times = (act.time for act in done if act.action in ("discard", "erase"))
    return max(moment(cycle["finished_at"]), next(times, found.status.received_at))
