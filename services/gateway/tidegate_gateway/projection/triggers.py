"""Computes a trigger's status from its cycles and from the places of its flows."""

import re
import sqlite3
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import asdict

from tidegate.basics.statuses import SUCCEEDED, Status, worst
from tidegate.model import subjects
from tidegate.model.catalog import Dropper
from tidegate.model.outcomes import DISCARDED, SUPERSEDED, TOPIC_REMOVED
from tidegate.replies import (
    EmittedEvent,
    LogLine,
    Replayed,
    TriggerDetail,
    TriggerRun,
    TriggerStatus,
)
from tidegate_gateway.projection import acts, courses, logs, waits
from tidegate_gateway.projection.snapshot import Snapshot, moment

_MOST_EMITTED = 1000
_MOST_REPLAYS = 100
SHORT_ID = 16
MOST_IDS = 20
UNKNOWN = "there is no such trigger"
_TRIGGER = (
    "SELECT triggers.*, subject, seq IN (SELECT seq FROM erased) AS erased,"
    " (SELECT json_group_object(name, value) FROM labels WHERE labels.seq = triggers.seq) AS labels"
    " FROM triggers JOIN queues ON queue = queues.id"
)

_LEGS = f"{_TRIGGER} WHERE triggers.id = %s ORDER BY seq"


class Found(NamedTuple):
    """A trigger has a row for its arrival, and one more each time that a flow's pause has ended."""

    status: TriggerStatus
    rows: list[sqlite3.Row]
    # Each flow has the row here at which it has got to, by its name.
    latest: dict[str, sqlite3.Row]
    cycles: list[sqlite3.Row]

    @property
    def seqs(self) -> list[int]:
        return [row["seq"] for row in self.rows]

    @property
    def distinct_cycles(self) -> list[sqlite3.Row]:
        """Retention stores a pause again, which is no further cycle."""
        once = {(c["flow_id"], c["started_at"], c["status"]): c for c in reversed(self.cycles)}
        return list(reversed(once.values()))

    def row(self, flow: str | None) -> sqlite3.Row:
        return self.latest.get(flow or "", self.rows[0])

    def pause_of(self, flow: str) -> tuple[str, int]:
        """Returns the flow's id, and the sequence at which it has paused the trigger."""
        return next((c["flow_id"], c["seq"]) for c in reversed(self.cycles) if c["flow"] == flow)

    def parked_by(self, flow: str | None = None) -> list[str]:
        """Returns the ids of the flows that have it parked. `flow` filters by name."""
        return [c["flow_id"] for c in self.cycles if c["parked"] == 1 and flow in (None, c["flow"])]


class Whereabouts(NamedTuple):
    """Says where the log may still have a trigger whole."""

    id: str
    seqs: list[int]
    parked_by: list[str] = []
    # These events of the run stream hold it while it is paused.
    records: list[int] = []
    erased: bool = False


def by_id(view: Snapshot, trigger_id: str, *, count_ahead: bool = True) -> Found | None:
    """Without `count_ahead` this is faster, but `waiting_for` ignores the triggers ahead."""
    return _found(view, view.db.execute(_LEGS % "?", (trigger_id,)).fetchall(), count_ahead)


def ids_starting(view: Snapshot, table: Literal["triggers", "runs"], start: str) -> list[str]:
    """Returns the first few. An id begins with its time, so a short start would fit very many."""
    if not re.fullmatch(r"[0-9a-f]{8,32}", start := start.lower()):
        return []
    query = f"SELECT DISTINCT id FROM {table} WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
    return [row[0] for row in view.db.execute(query, (start, f"{start}g", MOST_IDS))]


def whole_id(view: Snapshot, given: str) -> str:
    """Completes an id that is cut short, as the console shows it, if only one begins like that."""
    found = ids_starting(view, "triggers", given) if SHORT_ID <= len(given) < 32 else []
    return found[0] if len(found) == 1 else given


def by_seq(view: Snapshot, seq: int, *, count_ahead: bool = True) -> Found | None:
    query = _LEGS % "(SELECT id FROM triggers WHERE seq = ?)"
    return _found(view, view.db.execute(query, (seq,)).fetchall(), count_ahead)


def statuses(view: Snapshot, trigger_ids: list[str]) -> list[TriggerStatus]:
    found = (by_id(view, one, count_ahead=False) for one in trigger_ids)
    return [one.status for one in found if one]


def seqs_of(view: Snapshot, trigger_ids: list[str]) -> list[int]:
    query = "SELECT seq FROM triggers WHERE id IN (SELECT value FROM json_each(?))"
    return [seq for (seq,) in view.db.execute(query, (msgspec.json.encode(trigger_ids).decode(),))]


def whereabouts(view: Snapshot, trigger_id: str) -> Whereabouts | None:
    rows = view.db.execute(_LEGS % "?", (trigger_id,)).fetchall()
    seqs, erased = [row["seq"] for row in rows], any(row["erased"] for row in rows)
    cycles = [cycle for seq in seqs for cycle in _cycles(view, seq)]
    query = "SELECT record FROM pauses WHERE flow_id = ? AND seq = ?"
    records = [r for c in cycles for (r,) in view.db.execute(query, (c["flow_id"], c["seq"]))]
    parked_by = [cycle["flow_id"] for cycle in cycles if cycle["parked"] == 1]
    return Whereabouts(trigger_id, seqs, parked_by, records, erased) if seqs else None


def detail(
    view: Snapshot, trigger_id: str, output: int = logs.MAX_LINES, owner: str | None = None
) -> TriggerDetail | None:
    """If `output` is 0, error texts and steps are left out too. `owner` is one flow's id."""
    found = by_id(view, trigger_id)
    if found is None or owner not in (None, subjects.queue_owner(found.rows[0]["subject"])):
        return None
    status, cycles = found.status, found.distinct_cycles
    lines = [LogLine(status.received_at, "INFO", _arrival(status))]
    for cycle in cycles:
        lines += logs.cycle_lines(cycle, trigger_id, errors=output > 0)
    done = acts.on(view, trigger_id)
    for act in done if output else ():
        lines.append(LogLine(act.time, "INFO", f"{act.action.title()} by {act.by}", act.flow))
    if status.status is Status.SKIPPED and not cycles:
        lines.append(LogLine(status.received_at, "WARNING", f"SKIPPED: {status.reason}"))
    if status.webhook in view.catalog.awaited and not found.rows[0]["key"]:
        lines.append(LogLine(status.received_at, "WARNING", "It has no key, so it ends no pause"))
    for row in found.rows if output else ():
        lines += logs.output(view, "lines.seq = ?", [row["seq"]], output)
    for cycle in cycles if output else ():
        if (first := courses.of(cycle).batch) not in (None, trigger_id) and not cycle["reason"]:
            of_batch = [_seq_of(view, first), cycle["run_id"]]
            lines += logs.output(view, "lines.seq = ? AND run_id = ?", of_batch, output)
    for run in status.runs:
        if run.status in SUCCEEDED:
            seq = _seq_of(view, run.batch) if run.batch else found.row(run.flow)["seq"]
            run.result = _result(view, run.run_id, seq)
    return TriggerDetail(
        **asdict(status),
        result=status.first_result,
        emitted=_emitted(view, trigger_id) if output else [],
        replays=list(_replays(view, trigger_id)),
        acts=done,
        attempts=[courses.attempt(c) for c in cycles if output and not c["reason"]],
        log=logs.in_order(lines),
    )


def _replays(view: Snapshot, trigger_id: str) -> Iterator[Replayed]:
    query = "SELECT seq FROM triggers WHERE replay_of = ? AND leg = 0 ORDER BY seq LIMIT ?"
    for (seq,) in view.db.execute(query, (trigger_id, _MOST_REPLAYS)).fetchall():
        if found := by_seq(view, seq, count_ahead=False):
            yield Replayed(found.status.id, found.status.status, found.status.received_at)


def _seq_of(view: Snapshot, trigger_id: str | None) -> int:
    query = "SELECT coalesce(max(seq), 0) FROM triggers WHERE id = ?"
    return int(view.db.execute(query, (trigger_id,)).fetchone()[0])


def _emitted(view: Snapshot, trigger_id: str) -> list[EmittedEvent]:
    query = "SELECT id, webhook FROM triggers WHERE caused_by = ? AND leg = 0 AND kind = 'topic'"
    return [
        EmittedEvent(*row)
        for row in view.db.execute(f"{query} ORDER BY seq LIMIT ?", (trigger_id, _MOST_EMITTED))
    ]


def _result(view: Snapshot, run_id: str | None, seq: int) -> msgspec.Raw | None:
    """Returns the JSON as it is, so that numbers keep their digits."""
    query = "SELECT value FROM results WHERE run_id = ? AND seq = ?"
    row = view.db.execute(query, (run_id, seq)).fetchone()
    return msgspec.Raw(row[0]) if row else None


def _arrival(trigger: TriggerStatus) -> str:
    if trigger.replay_of:
        return f"Received as a replay of {trigger.replay_of}"
    if trigger.kind != "schedule" or trigger.due_at is None:
        return "Received"
    stands_for = f", standing for {trigger.ticks} ticks" if (trigger.ticks or 1) > 1 else ""
    return f"Due at {trigger.due_at.isoformat()}{stands_for}"


def _cycles(view: Snapshot, seq: int) -> list[sqlite3.Row]:
    return view.db.execute(
        "SELECT cycles.*, runs.id AS run_id, flow_id, runs.steps AS labels FROM cycles"
        " JOIN runs ON run = runs.seq WHERE cycles.seq = ? ORDER BY run",
        (seq,),
    ).fetchall()


def _found(view: Snapshot, rows: list[sqlite3.Row], count_ahead: bool) -> Found | None:
    runs, latest, cycles = list[TriggerRun](), dict[str, sqlite3.Row](), []
    for row in rows:
        cycles += (own := _cycles(view, row["seq"]))
        newer = list(_runs(view, row, own, count_ahead))
        latest |= {run.flow: row for run in newer}
        runs = [run for run in runs if latest[run.flow] is not row] + newer
    status = _status(view, rows[0], runs, cycles) if rows else None
    return Found(status, rows, latest, cycles) if status else None


def _status(
    view: Snapshot, row: sqlite3.Row, runs: list[TriggerRun], cycles: list[sqlite3.Row]
) -> TriggerStatus | None:
    """Returns None for a trigger that is still stored after all of its history has expired."""
    queue, seq, catalog = row["subject"], row["seq"], view.catalog
    due_at: Any = moment(row["due_at"]) if row["due_at"] and not row["leg"] else None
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
    elif webhook and catalog.is_unattached(webhook) and seq > webhook.places.get(queue, 0):
        status, waiting_for = Status.QUEUED, "a flow to be attached to its webhook"
    elif webhook and webhook.name in catalog.retained:
        # Storing it was all there was to do: pauses and subscribers find it in the log.
        status, waiting_for = Status.SUCCESS, None
    elif row["erased"] or queue == subjects.REMOVED_TOPICS:
        status, waiting_for = Status.SKIPPED, None
    else:
        return None
    reason = row["reason"] or (cycles[-1]["reason"] if cycles else None)
    reason = TOPIC_REMOVED if queue == subjects.REMOVED_TOPICS else reason
    newer = ((cycle["reason"] or "").partition(SUPERSEDED)[2] for cycle in cycles)
    return TriggerStatus(
        id=row["id"],
        status=status,
        kind=row["kind"],
        webhook=row["webhook"],
        topic=row["webhook"] if row["kind"] == "topic" else None,
        caused_by=row["caused_by"],
        labels=msgspec.json.decode(row["labels"]),
        erased=bool(row["erased"]),
        superseded_by=next(filter(None, newer), None),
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
    """Yields an entry for each flow that has ended or paused it, dropped it, or has yet to."""
    queue, seq, only_for = row["subject"], row["seq"], row["only_for"]
    last = {cycle["flow_id"]: cycle for cycle in cycles}
    done = {flow_id for flow_id, cycle in last.items() if cycle["status"] != Status.QUEUED}
    for flow_id, final in last.items():
        if flow_id in done:
            entry = _entry(final["flow"], Status(final["status"]), final)
            run_ids = (c["run_id"] for c in reversed(cycles) if c["flow_id"] == flow_id)
            entry.run_id, entry.parked = next(filter(None, run_ids), None), final["parked"] == 1
            if entry.status is Status.SCHEDULED and (pause := courses.of(final).pause):
                entry.pause, entry.waiting_for = pause, courses.waiting_for(pause)
            yield entry
    for name, flow_id in view.discarded_for(queue, seq):
        if name and flow_id and flow_id not in done and not (row["leg"] and flow_id != only_for):
            done.add(flow_id)
            cycle = last.get(flow_id)
            running = _running(view, name, flow_id, seq, cycle)
            yield running or _entry(name, Status.SKIPPED, cycle)
    for flow, lane in view.catalog.readers(queue):
        if flow.id not in done and (flow.id in only_for.split() if only_for else not row["leg"]):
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
    facts = (cycle["run_id"], cycle["attempt"], cycle["error"], None, False)
    return TriggerRun(flow, status, *facts, batch=courses.of(cycle).batch)


def _running(
    view: Snapshot, flow: str, flow_id: str, seq: int, cycle: sqlite3.Row | None
) -> TriggerRun | None:
    if (run_id := view.run_of(flow_id, seq)) is None:
        return None
    entry = _entry(flow, Status.RUNNING, cycle)
    entry.run_id, entry.attempts = run_id, entry.attempts + 1
    return entry
