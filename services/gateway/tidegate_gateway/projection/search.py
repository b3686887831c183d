"""Finds triggers, newest first: each index offers candidates, and their real status decides."""

import heapq
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from tidegate.basics import ranges
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.events import AppliedFlow
from tidegate.replies import Page, TriggerStatus
from tidegate_gateway.projection import schema, triggers, unfinished
from tidegate_gateway.projection.flows import unclaimed
from tidegate_gateway.projection.runs import status_condition
from tidegate_gateway.projection.snapshot import Part, Snapshot
from tidegate_gateway.projection.triggers import Found

_IN_TIME = "received_at >= :since AND received_at < :until AND seq >= :low AND seq < :before"


class Filter(NamedTuple):
    flow: str | None = None
    webhook: str | None = None
    status: Status | None = None
    since: datetime | None = None
    until: datetime | None = None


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


def matches(
    view: Snapshot, wanted: Filter, before: int, *, count_ahead: bool = True
) -> Iterator[tuple[int, Found]]:
    for seq, _ in groupby(heapq.merge(*_candidates(view, wanted, before), reverse=True)):
        found = triggers.by_seq(view, seq, count_ahead=count_ahead)
        if found and fits(found.status, wanted) and seq == _listed_at(found, wanted):
            yield seq, found


def _listed_at(found: Found, wanted: Filter) -> int:
    """A trigger that has been woken has several sequences, and must be listed only once."""
    runs = (run for run in found.status.runs if wanted.flow in (None, run.flow))
    seqs = (found.row(run.flow)["seq"] for run in runs if run.status is wanted.status)
    return max(seqs, default=found.seqs[0])


def fits(trigger: TriggerStatus, wanted: Filter) -> bool:
    if wanted.webhook not in (None, trigger.webhook):
        return False
    if wanted.since and trigger.received_at < wanted.since:
        return False
    if wanted.until and trigger.received_at >= wanted.until:
        return False
    if wanted.flow is None:
        # One flow may have parked it while another has yet to take it.
        parked = wanted.status is Status.ERROR and any(run.parked for run in trigger.runs)
        return parked or wanted.status in (None, trigger.status)
    return any(r.flow == wanted.flow and wanted.status in (None, r.status) for r in trigger.runs)


def _candidates(view: Snapshot, wanted: Filter, before: int) -> Iterator[Iterator[int]]:
    values: dict[str, Any] = {
        "before": before,
        "flow": wanted.flow,
        "webhook": wanted.webhook,
        "since": wanted.since.timestamp() if wanted.since else float("-inf"),
        "until": wanted.until.timestamp() if wanted.until else float("inf"),
        "low": 0,
    }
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

    of_webhook = "(:webhook IS NULL OR webhook = :webhook)"
    for part in _parts(view, wanted):
        within = "queue = (SELECT id FROM queues WHERE subject = :q)"
        low, high = max(values["low"], part.after + 1), min(values["before"] - 1, part.until) + 1
        yield select("triggers", within, q=part.queue, low=low, before=high)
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
    if wanted.flow is None and wanted.status is None:
        if wanted.webhook not in view.catalog.webhooks:
            yield select("triggers", of_webhook)
    elif wanted.status is None or wanted.status.final:
        conditions = ["flow = :flow"] if wanted.flow is not None else []
        conditions += [status_condition(wanted.status)] if wanted.status else []
        rare = wanted.status not in (None, Status.SUCCESS)
        cycles = "cycles INDEXED BY cycles_by_status" if rare else "cycles"
        yield select(f"{cycles} CROSS JOIN triggers USING (seq)", of_webhook, *conditions)


def _parts(view: Snapshot, wanted: Filter) -> Iterator[Part]:
    """Yields the parts of queues where matches may lie that have no row in `cycles`."""
    catalog = view.catalog
    if wanted.flow is None and wanted.status is None:
        if webhook := catalog.webhooks.get(wanted.webhook or ""):
            yield from (Part(queue, 0) for queue in catalog.webhook_queues(webhook))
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
