"""Computes a trigger's status from its cycles and from the places of its flows."""

import sqlite3
from collections.abc import Iterator

from msgspec.structs import asdict

from tidegate.basics.statuses import Status, worst
from tidegate.model import subjects
from tidegate.model.catalog import Dropper
from tidegate.model.outcomes import DISCARDED
from tidegate.replies import LogLine, TriggerDetail, TriggerRun, TriggerStatus
from tidegate_gateway.projection import logs, waits
from tidegate_gateway.projection.snapshot import Snapshot, moment

_TRIGGER = "SELECT triggers.*, subject FROM triggers JOIN queues ON queue = queues.id"


def row_of(view: Snapshot, trigger_id: str) -> sqlite3.Row | None:
    query = f"{_TRIGGER} WHERE triggers.id = ?"
    row: sqlite3.Row | None = view.db.execute(query, (trigger_id,)).fetchone()
    return row


def row_at(view: Snapshot, seq: int) -> sqlite3.Row | None:
    row: sqlite3.Row | None = view.db.execute(f"{_TRIGGER} WHERE seq = ?", (seq,)).fetchone()
    return row


def at(view: Snapshot, seq: int, *, count_ahead: bool = True) -> TriggerStatus | None:
    """Without `count_ahead` this is faster, but `waiting_for` ignores the triggers ahead."""
    row = row_at(view, seq)
    return _status(view, row, _cycles(view, seq), count_ahead) if row else None


def detail(
    view: Snapshot, trigger_id: str, output: int = logs.MAX_LINES, owner: str | None = None
) -> TriggerDetail | None:
    """If `output` is 0, the log omits error texts too. `owner` limits it to one flow's id."""
    row = row_of(view, trigger_id)
    if row is None or owner not in (None, subjects.queue_owner(row["subject"])):
        return None
    cycles = _cycles(view, row["seq"])
    if (status := _status(view, row, cycles)) is None:
        return None
    lines = [LogLine(status.received_at, "INFO", _arrival(status))]
    for cycle in cycles:
        lines += logs.cycle_lines(cycle, trigger_id, errors=output > 0)
    if status.status is Status.SKIPPED and not cycles:
        lines.append(LogLine(status.received_at, "WARNING", f"SKIPPED: {status.reason}"))
    if output:
        lines += logs.output(view, "lines.seq = ?", row["seq"], output)
    return TriggerDetail(**asdict(status), log=logs.in_order(lines))


def _arrival(trigger: TriggerStatus) -> str:
    if trigger.replay_of:
        return f"Received as a replay of {trigger.replay_of}"
    if trigger.kind != "schedule" or trigger.due_at is None:
        return "Received"
    stands_for = f", standing for {trigger.ticks} ticks" if (trigger.ticks or 1) > 1 else ""
    return f"Due at {trigger.due_at.isoformat()}{stands_for}"


def parked_by(view: Snapshot, seq: int, flow: str | None = None) -> list[str]:
    """Returns the ids of the flows that have this trigger parked. `flow` filters by name."""
    cycles = _cycles(view, seq)
    return [c["flow_id"] for c in cycles if c["parked"] == 1 and flow in (None, c["flow"])]


def _cycles(view: Snapshot, seq: int) -> list[sqlite3.Row]:
    return view.db.execute(
        "SELECT cycles.*, runs.id AS run_id, flow_id FROM cycles JOIN runs ON run = runs.seq"
        " WHERE cycles.seq = ? ORDER BY run",
        (seq,),
    ).fetchall()


def _status(
    view: Snapshot, row: sqlite3.Row, cycles: list[sqlite3.Row], count_ahead: bool = True
) -> TriggerStatus | None:
    """Returns None for a trigger that is still stored after all of its history has expired."""
    queue, seq, catalog = row["subject"], row["seq"], view.catalog
    runs = list(_runs(view, row, cycles, count_ahead))
    due_at = row["due_at"] and moment(row["due_at"])
    owner = catalog.flows_by_id.get(subjects.queue_owner(queue))
    webhook = catalog.webhooks_by_id.get(subjects.queue_owner(queue))
    if row["reason"]:
        runs = [_entry(owner.name if owner else "", Status.SKIPPED, None)]
    elif subjects.queue_kind(queue) == "delayed" and not (runs or row["written_off"]):
        runs = [_entry(owner.name if owner else "", Status.SCHEDULED, None)]
        runs[0].waiting_for = f"its time, {due_at.isoformat(timespec='seconds')}"
    if runs:
        status = worst(run.status for run in runs)
        waiting_for = next((run.waiting_for for run in runs if run.waiting_for), None)
    elif row["written_off"] or Dropper() in view.discarded_for(queue, seq):
        status, waiting_for = Status.SKIPPED, None
    elif webhook and not catalog.attached(webhook) and seq > webhook.places.get(queue, 0):
        status, waiting_for = Status.QUEUED, "a flow to be attached to its webhook"
    else:
        return None
    reason = row["reason"] or (cycles[-1]["reason"] if cycles else None)
    return TriggerStatus(
        id=row["id"],
        status=status,
        kind=row["kind"],
        webhook=row["webhook"],
        received_at=moment(row["received_at"]),
        due_at=due_at,
        ticks=row["ticks"],
        reason=reason or (DISCARDED if status is Status.SKIPPED else None),
        replay_of=row["replay_of"],
        content_type=row["content_type"] or None,
        size=row["size"],
        last_error=next((run.last_error for run in runs if run.last_error), None),
        waiting_for=waiting_for,
        runs=runs,
    )


def _runs(
    view: Snapshot, row: sqlite3.Row, cycles: list[sqlite3.Row], count_ahead: bool
) -> Iterator[TriggerRun]:
    """Yields an entry for each flow that has finished it, had it discarded, or has yet to."""
    queue, seq, only_for = row["subject"], row["seq"], row["only_for"]
    last = {cycle["flow_id"]: cycle for cycle in cycles}
    done = {flow_id for flow_id, cycle in last.items() if Status(cycle["status"]).final}
    for flow_id, final in last.items():
        if flow_id in done:
            entry = _entry(final["flow"], Status(final["status"]), final)
            run_ids = (c["run_id"] for c in reversed(cycles) if c["flow_id"] == flow_id)
            entry.run_id, entry.parked = next(filter(None, run_ids), None), final["parked"] == 1
            yield entry
    for name, flow_id in view.discarded_for(queue, seq):
        if name and flow_id and flow_id not in done:
            done.add(flow_id)
            cycle = last.get(flow_id)
            running = _running(view, name, flow_id, seq, cycle)
            yield running or _entry(name, Status.SKIPPED, cycle)
    for flow, lane in view.catalog.readers(queue):
        if flow.id not in done and (not only_for or flow.id in only_for.split()):
            cycle = last.get(flow.id)
            run = _running(view, flow.name, flow.id, seq, cycle)
            if run is None and (wait := waits.of(view, flow, lane, row, cycle, count_ahead)):
                run = _entry(flow.name, Status.QUEUED, cycle)
                run.waiting_for, run.stopped, run.held, run.retry_at, run.behind = wait
            if run and not (run.stopped or run.held) and (trouble := view.trouble(queue, lane)):
                run.waiting_for = f"Tidegate to recover ({trouble})"
            yield from [run] if run else ()


def _entry(flow: str, status: Status, cycle: sqlite3.Row | None) -> TriggerRun:
    if cycle is None:
        return TriggerRun(flow, status, None, 0, None, None, False)
    return TriggerRun(flow, status, cycle["run_id"], cycle["attempt"], cycle["error"], None, False)


def _running(
    view: Snapshot, flow: str, flow_id: str, seq: int, cycle: sqlite3.Row | None
) -> TriggerRun | None:
    if (run_id := view.run_of(flow_id, seq)) is None:
        return None
    entry = _entry(flow, Status.RUNNING, cycle)
    entry.run_id, entry.attempts = run_id, entry.attempts + 1
    return entry
