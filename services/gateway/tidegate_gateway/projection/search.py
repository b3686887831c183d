"""Finds triggers, newest first: each index offers candidates, and their real status decides."""

import heapq
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from typing import NamedTuple

from tidegate import subjects
from tidegate.events import AppliedFlow
from tidegate.replies import Page, TriggerStatus
from tidegate.spans import END
from tidegate.statuses import Status
from tidegate_gateway.projection import schema, triggers
from tidegate_gateway.projection.flows import webhook_spans
from tidegate_gateway.projection.runs import status_condition
from tidegate_gateway.projection.snapshot import Snapshot, Span

_IN_TIME = "received_at >= :since AND received_at < :until AND seq < :before"


class Filter(NamedTuple):
    flow: str | None = None
    webhook: str | None = None
    status: Status | None = None
    since: datetime | None = None
    until: datetime | None = None


def search(view: Snapshot, wanted: Filter, before: int, limit: int) -> Page[TriggerStatus]:
    items: list[TriggerStatus] = []
    for seq, trigger in matches(view, wanted, before):
        if len(items) == limit:
            return Page(items, str(before))
        items.append(trigger)
        before = seq
    return Page(items, None)


def matches(view: Snapshot, wanted: Filter, before: int) -> Iterator[tuple[int, TriggerStatus]]:
    for seq, _ in groupby(heapq.merge(*_candidates(view, wanted, before), reverse=True)):
        trigger = triggers.at(view, seq)
        if trigger and _fits(trigger, wanted):
            yield seq, trigger


def _fits(trigger: TriggerStatus, wanted: Filter) -> bool:
    if wanted.webhook not in (None, trigger.webhook):
        return False
    if wanted.since and trigger.received_at < wanted.since:
        return False
    if wanted.until and trigger.received_at >= wanted.until:
        return False
    if wanted.flow is None:
        return wanted.status in (None, trigger.status)
    return any(r.flow == wanted.flow and wanted.status in (None, r.status) for r in trigger.runs)


def _candidates(view: Snapshot, wanted: Filter, before: int) -> Iterator[Iterator[int]]:
    values = {
        "before": before,
        "flow": wanted.flow,
        "since": wanted.since.timestamp() if wanted.since else float("-inf"),
        "until": wanted.until.timestamp() if wanted.until else float("inf"),
    }

    def select(tables: str, *conditions: str, **more: object) -> Iterator[int]:
        where = " AND ".join((_IN_TIME, *conditions))
        query = f"SELECT seq FROM {tables} WHERE {where} ORDER BY seq DESC"
        return (row[0] for row in view.db.execute(query, values | more))

    for span in _spans(view, wanted):
        within = "queue = (SELECT id FROM queues WHERE subject = :q) AND seq > :a AND seq <= :b"
        yield select("triggers", within, q=span.queue, a=span.after, b=span.until)
    if wanted.status in (None, Status.RUNNING):
        running = view.db.execute("SELECT current FROM lanes WHERE current < ?", (before,))
        yield iter(sorted((row[0] for row in running), reverse=True))
    if wanted.flow is None and wanted.status is None:
        yield select("triggers", "(:name IS NULL OR webhook = :name)", name=wanted.webhook)
    elif wanted.status is None or wanted.status.final:
        conditions = ["flow = :flow"] if wanted.flow is not None else []
        conditions += [status_condition(wanted.status)] if wanted.status else []
        yield select("cycles CROSS JOIN triggers USING (seq)", *conditions)


def _spans(view: Snapshot, wanted: Filter) -> Iterator[Span]:
    """The matches that have no cycle to be found by."""
    catalog = view.catalog
    if wanted.flow is None and wanted.status is None:
        return
    if wanted.status in (None, Status.SKIPPED):
        for flow in _flows(view, wanted):
            if flow.definition.schedule or wanted.flow:
                yield Span(schema.skipped_ticks(subjects.tick_queue(flow.id)), 0)
        for discard in catalog.discards:
            if wanted.flow in (None, discard.flow):
                yield Span(discard.queue, discard.after, discard.until or END)
    if wanted.status in (None, Status.SCHEDULED):
        yield from (Span(subjects.delayed(flow.id), 0) for flow in _flows(view, wanted))
    if wanted.status in (None, Status.QUEUED):
        yield from (span for flow in _flows(view, wanted) for span in view.waiting(flow))
        for webhook in catalog.webhooks.values() if wanted.flow is None else ():
            if not catalog.attached(webhook):
                yield from webhook_spans(view, webhook)


def _flows(view: Snapshot, wanted: Filter) -> Iterator[AppliedFlow]:
    return (flow for flow in view.catalog.flows.values() if wanted.flow in (None, flow.name))
