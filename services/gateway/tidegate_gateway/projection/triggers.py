"""The status of one trigger, from its cycles and from where its flows stand."""

import sqlite3
from collections.abc import Iterator

from msgspec.structs import asdict

from tidegate import subjects
from tidegate.catalog import ignores_switch, starts_run
from tidegate.events import AppliedFlow
from tidegate.replies import LogLine, TriggerDetail, TriggerRun, TriggerStatus
from tidegate.statuses import Status, worst
from tidegate_gateway.projection import logs
from tidegate_gateway.projection.snapshot import END, Snapshot, Span, moment

_TRIGGER = "SELECT triggers.*, subject FROM triggers JOIN queues ON queue = queues.id"


def row_of(view: Snapshot, trigger_id: str) -> sqlite3.Row | None:
    query = f"{_TRIGGER} WHERE triggers.id = ?"
    row: sqlite3.Row | None = view.db.execute(query, (trigger_id,)).fetchone()
    return row


def at(view: Snapshot, seq: int) -> TriggerStatus | None:
    row = view.db.execute(f"{_TRIGGER} WHERE seq = ?", (seq,)).fetchone()
    return _status(view, row, _cycles(view, seq)) if row else None


def detail(
    view: Snapshot, trigger_id: str, output: int = logs.MAX_LINES, owner: str | None = None
) -> TriggerDetail | None:
    """With no `output` lines, the log has no error text either. `owner` is a flow's id."""
    row = row_of(view, trigger_id)
    if row is None or owner not in (None, subjects.queue_owner(row["subject"])):
        return None
    cycles = _cycles(view, row["seq"])
    status = _status(view, row, cycles)
    lines = [LogLine(status.received_at, "INFO", _arrival(status))]
    lines += (
        line for cycle in cycles for line in logs.cycle_lines(cycle, trigger_id, errors=output > 0)
    )
    if status.status is Status.SKIPPED and not cycles:
        lines.append(LogLine(status.received_at, "WARNING", f"SKIPPED: {status.reason}"))
    if output:
        lines += logs.output(view, "lines.seq = ?", row["seq"], output)
    return TriggerDetail(**asdict(status), log=logs.in_order(lines))


def _arrival(trigger: TriggerStatus) -> str:
    if trigger.kind != "schedule" or trigger.due_at is None:
        return "Received"
    stands_for = f", standing for {trigger.ticks} ticks" if (trigger.ticks or 1) > 1 else ""
    return f"Due at {trigger.due_at.isoformat()}{stands_for}"


def _cycles(view: Snapshot, seq: int) -> list[sqlite3.Row]:
    return view.db.execute(
        "SELECT cycles.*, runs.id AS run_id, flow_id FROM cycles JOIN runs ON run = runs.seq"
        " WHERE cycles.seq = ? ORDER BY run",
        (seq,),
    ).fetchall()


def _status(view: Snapshot, row: sqlite3.Row, cycles: list[sqlite3.Row]) -> TriggerStatus:
    queue, seq = row["subject"], row["seq"]
    runs, due_at = list(_runs(view, queue, seq, cycles)), row["due_at"] and moment(row["due_at"])
    owner = view.catalog.flows_by_id.get(subjects.queue_owner(queue))
    if row["reason"]:
        runs = [_entry(owner.name if owner else "", Status.SKIPPED, None)]
    elif subjects.queue_kind(queue) == "delayed" and not runs:
        runs = [_entry(owner.name if owner else "", Status.SCHEDULED, None)]
        runs[0].waiting_for = f"its time, {due_at.isoformat(timespec='seconds')}"
    if runs:
        status = worst(run.status for run in runs)
        waiting_for = next((run.waiting_for for run in runs if run.waiting_for), None)
    elif any(d.queue == queue and seq > d.after for d in view.catalog.discards if not d.flow):
        status, waiting_for = Status.SKIPPED, None
    else:
        status, waiting_for = Status.QUEUED, "a flow to be attached to its webhook"
    reason = None
    if status in (Status.SKIPPED, Status.ERROR_SKIP):
        given = (cycle["reason"] for cycle in reversed(cycles))
        reason = row["reason"] or next(given, None) or "discarded by an operator"
    webhook = view.catalog.webhooks_by_id.get(subjects.queue_owner(queue))
    return TriggerStatus(
        id=row["id"],
        status=status,
        kind=row["kind"],
        webhook=webhook.name if webhook else row["webhook"],
        received_at=moment(row["received_at"]),
        due_at=due_at,
        ticks=row["ticks"],
        reason=reason,
        content_type=row["content_type"] or None,
        size=row["size"],
        last_error=next((run.last_error for run in runs if run.last_error), None),
        waiting_for=waiting_for,
        runs=runs,
    )


def _runs(view: Snapshot, queue: str, seq: int, cycles: list[sqlite3.Row]) -> Iterator[TriggerRun]:
    """One entry for each flow that has finished it, has yet to, or has had it discarded."""
    last = {cycle["flow_id"]: cycle for cycle in cycles}
    done = {flow_id for flow_id, cycle in last.items() if Status(cycle["status"]).final}
    for flow_id, final in last.items():
        if flow_id in done:
            yield _entry(final["flow"], Status(final["status"]), final)
    for discard in view.catalog.discards:
        covered = discard.queue == queue and discard.after < seq <= (discard.until or END)
        if covered and discard.flow and discard.flow_id and discard.flow_id not in done:
            cycle = last.get(discard.flow_id)
            running = _running(view, discard.flow, discard.flow_id, seq, cycle)
            yield running or _entry(discard.flow, Status.SKIPPED, cycle)
    for flow, _ in view.catalog.readers(queue):
        if flow.id not in done and seq > flow.places.get(queue, 0):
            cycle = last.get(flow.id)
            running = _running(view, flow.name, flow.id, seq, cycle)
            yield running or _queued(view, flow, queue, seq, cycle)


def _entry(flow: str, status: Status, cycle: sqlite3.Row | None) -> TriggerRun:
    if cycle is None:
        return TriggerRun(flow, status, None, 0, None, None, False)
    return TriggerRun(flow, status, cycle["run_id"], cycle["attempt"], cycle["error"], None, False)


def _running(
    view: Snapshot, flow: str, flow_id: str, seq: int, cycle: sqlite3.Row | None
) -> TriggerRun | None:
    for lane in view.lanes(flow_id).values():
        if lane.current == seq:
            entry = _entry(flow, Status.RUNNING, cycle)
            entry.run_id, entry.attempts = lane.run_id, entry.attempts + 1
            return entry
    return None


def _queued(
    view: Snapshot, flow: AppliedFlow, queue: str, seq: int, cycle: sqlite3.Row | None
) -> TriggerRun:
    entry = _entry(flow.name, Status.QUEUED, cycle)
    if not ignores_switch(queue) and (reason := view.why_inactive(flow)):
        entry.waiting_for, entry.stopped = f'flow "{flow.name}" to be activated ({reason})', True
        return entry
    after = next(span.after for span in view.waiting(flow) if span.queue == queue)
    ahead = view.count(Span(queue, after, seq - 1))
    ahead += any(lane.current for lane in view.lanes(flow.id).values())
    idle = "a runner"
    if not starts_run(flow, queue):
        idle = "the flow's next tick"
    elif (plan := view.catalog.general.plan_for(flow.definition)) and plan.monthly_runs is not None:
        idle = "a runner, or next month if the plan's runs are used up"
    plural = "s" if ahead > 1 else ""
    entry.waiting_for = f"{ahead} earlier trigger{plural}" if ahead > 0 else idle
    return entry
