"""Finds triggers, newest first: each index offers candidates, and their real status decides."""

import heapq
import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from tidegate.basics import ranges
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.events import AppliedFlow
from tidegate.project.labels import MAX_LABELS
from tidegate.replies import Page, TriggerStatus
from tidegate_gateway.projection import schema, triggers, unfinished
from tidegate_gateway.projection.filters import ANY_LABEL, Filter
from tidegate_gateway.projection.flows import unclaimed
from tidegate_gateway.projection.runs import status_condition
from tidegate_gateway.projection.snapshot import Part, Snapshot, moment
from tidegate_gateway.projection.triggers import Found

_COMMON, _SIFTED = 1000, 500
_IN_TIME = "received_at >= :since AND received_at < :until AND seq >= :low AND seq < :before"
_OF_WEBHOOK = "(:webhook IS NULL OR webhook = :webhook)"
_LABELLED = (
    "labels CROSS JOIN triggers USING (seq) WHERE value = :value"
    f" AND :name IN (name, '{ANY_LABEL}') AND {_IN_TIME} AND {_OF_WEBHOOK}"
    " AND (:flow IS NULL OR webhook = :source OR replay_of IS NOT NULL"
    " OR EXISTS (SELECT 1 FROM cycles WHERE cycles.seq = triggers.seq AND flow = :flow))"
)


def search(view: Snapshot, any_of: list[Filter], before: int, limit: int) -> Page[TriggerStatus]:
    items: list[TriggerStatus] = []
    found = (matches(view, wanted, before) for wanted in any_of)
    for seq, (trigger, *_) in heapq.merge(*found, key=itemgetter(0), reverse=True):
        if seq == before:
            continue
        if len(items) == limit:
            return Page(items, str(before))
        items.append(trigger)
        before = seq
    return Page(items, None)


def received_at(view: Snapshot, cursor: int) -> datetime | None:
    """Returns the time to which a list has got with this cursor."""
    query = "SELECT received_at FROM triggers WHERE seq >= ? AND leg = 0 ORDER BY seq LIMIT 1"
    row = view.db.execute(query, (cursor,)).fetchone()
    return moment(row[0]) if row else None


def matches(
    view: Snapshot, wanted: Filter, before: int, *, count_ahead: bool = True
) -> Iterator[tuple[int, Found]]:
    return among(view, wanted, candidates(view, wanted, before), count_ahead=count_ahead)


def among(
    view: Snapshot, wanted: Filter, seqs: Iterable[int], *, count_ahead: bool = True
) -> Iterator[tuple[int, Found]]:
    """Yields those of the candidates that match, each trigger once."""
    is_narrow, seen = _is_narrow(view, wanted), set[str]()
    for seq in seqs:
        found = triggers.by_seq(view, seq, count_ahead=count_ahead)
        if not (found and wanted.fits(found.status)) or found.status.id in seen:
            continue
        if is_narrow or seq == _listed_at(found, wanted):
            seen.add(found.status.id)
            yield seq, found


def _is_narrow(view: Snapshot, wanted: Filter) -> bool:
    return bool(wanted.parked or wanted.held or wanted.cause or _leading_label(view, wanted))


def _leading_label(view: Snapshot, wanted: Filter) -> tuple[str, str] | None:
    """The rarest label offers the candidates, unless it is common and a rare state is asked for."""
    if not wanted.labels:
        return None
    few = "SELECT count(*) FROM (SELECT 1 FROM labels WHERE value = ? LIMIT ?)"
    counted = ((view.db.execute(few, (v, _COMMON)).fetchone()[0], n, v) for n, v in wanted.labels)
    count, name, value = min(counted)
    is_rare = (
        wanted.parked or wanted.held or wanted.cause or wanted.status not in (None, Status.SUCCESS)
    )
    return None if is_rare and count == _COMMON else (name, value)


def _with_label(view: Snapshot, seqs: Iterator[int], value: str) -> Iterator[int]:
    """This is far quicker than working out each status. Labels are at a trigger's first row."""
    query = (
        "SELECT given.seq FROM json_each(?) AS listed CROSS JOIN triggers AS given"
        " ON given.seq = listed.value WHERE given.leg OR EXISTS"
        " (SELECT 1 FROM labels WHERE labels.seq = given.seq AND labels.value = ?) ORDER BY 1 DESC"
    )
    while some := list(islice(seqs, _SIFTED)):
        yield from (seq for (seq,) in view.db.execute(query, (str(some), value)).fetchall())


def candidates(view: Snapshot, wanted: Filter, before: int) -> Iterator[int]:
    """Yields, newest first, the sequences of all triggers that may match."""
    sources = (_narrowly if _is_narrow(view, wanted) else _by_status)(view, wanted, before)
    seqs: Iterator[int] = (seq for seq, _ in groupby(heapq.merge(*sources, reverse=True)))
    # Each sieve nests in the one before, so their number needs a limit.
    for _, value in wanted.labels[:MAX_LABELS]:
        seqs = _with_label(view, seqs, value)
    return seqs


def _narrowly(view: Snapshot, wanted: Filter, before: int) -> Iterator[Iterator[int]]:
    """Few triggers have a label, are held or have failed, so the rest of the filter can wait."""
    if wanted.held:
        flows = (
            flow for flow in unfinished.failing_flows(view) if wanted.flow in (None, flow.name)
        )
        firsts = (key.first for flow in flows for key in unfinished.held(view, flow))
        yield iter(sorted((seq for seq in firsts if seq < before), reverse=True))
        return
    values = _values(wanted, before)
    if label := _leading_label(view, wanted):
        flow = view.catalog.flows.get(wanted.flow or "")
        values |= {"name": label[0], "value": label[1], "source": flow and flow.definition.source}
        source = _LABELLED
    else:
        failed = f"cycles INDEXED BY cycles_{'parked' if wanted.parked else 'by_cause'}"
        rest = "parked = 1" if wanted.parked else "cause = :cause"
        rest += " AND cause IS coalesce(:cause, cause) AND flow = coalesce(:flow, flow)"
        source = f"{failed} WHERE {rest} AND seq < :before"
    yield (row[0] for row in view.db.execute(f"SELECT seq FROM {source} ORDER BY seq DESC", values))


def _values(wanted: Filter, before: int) -> dict[str, Any]:
    return {
        "before": before,
        "flow": wanted.flow,
        "webhook": wanted.webhook,
        "cause": wanted.cause,
        "since": wanted.since.timestamp() if wanted.since else float("-inf"),
        "until": wanted.until.timestamp() if wanted.until else float("inf"),
        "low": 0,
    }


def _listed_at(found: Found, wanted: Filter) -> int:
    """A trigger that has been woken has several sequences, and must be listed only once."""
    runs = (run for run in found.status.runs if wanted.flow in (None, run.flow))
    seqs = (found.row(run.flow)["seq"] for run in runs if run.status is wanted.status)
    return max(seqs, default=found.seqs[0])


def _by_status(view: Snapshot, wanted: Filter, before: int) -> Iterator[Iterator[int]]:
    values = _values(wanted, before)
    if wanted.since or wanted.until:
        blocks = "FROM blocks WHERE latest >= :since AND earliest < :until"
        low, high = view.db.execute(f"SELECT min(block), max(block) {blocks}", values).fetchone()
        if low is None:
            return
        values |= {"low": low * schema.BLOCK, "before": min(before, (high + 1) * schema.BLOCK)}

    def select(tables: str, *conditions: str, **more: object) -> Iterator[int]:
        where = " AND ".join((_IN_TIME, *conditions))
        query = f"SELECT seq FROM {tables} WHERE {where} ORDER BY seq DESC"
        return (row[0] for row in view.db.execute(query, values | more))

    by_webhook, is_its = "triggers INDEXED BY triggers_by_webhook", "webhook = :webhook"
    within = "queue = (SELECT id FROM queues WHERE subject = :q)"
    webhook = view.catalog.webhooks.get(wanted.webhook or "")
    own = list(view.catalog.webhook_queues(webhook)) if webhook else []
    for part in _parts(view, wanted):
        other = view.catalog.webhooks_by_id.get(subjects.queue_owner(part.queue))
        if other and wanted.webhook not in (None, other.name):
            continue
        low, high = max(values["low"], part.after + 1), min(values["before"] - 1, part.until) + 1
        yield select("triggers", within, _OF_WEBHOOK, q=part.queue, low=low, before=high)
    if wanted.status in (None, Status.RUNNING):
        running = "SELECT value FROM running, json_each(seqs) WHERE value < ? ORDER BY 1 DESC"
        yield (row[0] for row in view.db.execute(running, (before,)))
    if wanted.status is Status.QUEUED or (wanted.status is None and wanted.flow is not None):
        for flow in _flows(view, wanted):
            for lane, queue in view.queues(flow):
                if queue in view.state(flow, lane).read:
                    yield unfinished.passed(view, flow, queue, values["before"])
    for flow in _flows(view, wanted) if wanted.status is Status.SCHEDULED else ():
        paused = "pauses CROSS JOIN triggers USING (seq)"
        yield select(paused, "flow_id = :flow_id", flow_id=flow.id)
    if wanted.flow is None and wanted.status is Status.SKIPPED:
        yield select("triggers INDEXED BY triggers_written_off", "written_off IS NOT NULL")
        yield select("triggers", within, _OF_WEBHOOK, q=subjects.REMOVED_TOPICS)
    if wanted.flow is None and wanted.status is None:
        yield select(by_webhook, is_its) if wanted.webhook else select("triggers")
    elif wanted.status is None or wanted.status.final:
        conditions = ["flow = :flow"] if wanted.flow is not None else []
        conditions += [status_condition(wanted.status)] if wanted.status else []
        rare = wanted.status not in (None, Status.SUCCESS)
        if wanted.webhook and not rare and _has_fewer(view, own, wanted):
            ended = f"{by_webhook} CROSS JOIN cycles INDEXED BY cycles_by_trigger USING (seq)"
            yield select(ended, is_its, *conditions)
        else:
            cycles = "cycles INDEXED BY cycles_by_status" if rare else "cycles"
            yield select(f"{cycles} CROSS JOIN triggers USING (seq)", _OF_WEBHOOK, *conditions)


def _has_fewer(view: Snapshot, queues: list[str], wanted: Filter) -> bool:
    """Tells whether these queues have had fewer triggers than the filter's flow has finished."""
    flow = view.catalog.flows.get(wanted.flow or "")
    if flow is None:
        return wanted.flow is None
    query = (
        "SELECT total(total) < (SELECT total(count) FROM counts WHERE flow_id = ?)"
        " FROM queues WHERE subject IN (SELECT value FROM json_each(?))"
    )
    return bool(view.db.execute(query, (flow.id, json.dumps(queues))).fetchone()[0])


def _parts(view: Snapshot, wanted: Filter) -> Iterator[Part]:
    """Yields the parts of queues where matches may lie that have no row in `cycles`."""
    catalog = view.catalog
    if wanted.flow is None and wanted.status is None:
        return
    if wanted.status in (None, Status.SKIPPED):
        for flow in _flows(view, wanted):
            if flow.definition.schedule or wanted.flow:
                yield Part(schema.skipped_ticks(subjects.tick_queue(flow.id)), 0)
        for queue, by_flow in catalog.dropped.items():
            meant = (some for who, some in by_flow.items() if wanted.flow in (None, who.flow))
            yield from (Part(queue, *part) for part in ranges.merge(chain(*meant)))
    if wanted.flow is None and wanted.status is Status.SUCCESS:
        retained = (catalog.webhooks[name] for name in catalog.retained)
        yield from (Part(q, 0) for webhook in retained for q in catalog.webhook_queues(webhook))
    if wanted.status in (None, Status.SCHEDULED):
        yield from (Part(subjects.delayed(flow.id), 0) for flow in _flows(view, wanted))
    if wanted.status in (None, Status.QUEUED):
        for flow in _flows(view, wanted):
            for lane, queue in view.queues(flow):
                yield from view.unread(flow, lane, queue)
        for webhook in catalog.webhooks.values() if wanted.flow is None else ():
            for queue in () if catalog.attached(webhook) else catalog.webhook_queues(webhook):
                yield from unclaimed(view, webhook, queue)


def _flows(view: Snapshot, wanted: Filter) -> Iterator[AppliedFlow]:
    return (flow for flow in view.catalog.flows.values() if wanted.flow in (None, flow.name))
