"""Computes the status of flows and webhooks from the projection."""

from collections.abc import Iterator
from datetime import UTC, datetime

from tidegate.basics import ranges
from tidegate.basics.ranges import END, Range
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.catalog import Dropper
from tidegate.model.events import AppliedFlow, AppliedWebhook
from tidegate.replies import FlowStatus, Refusal, WebhookStatus
from tidegate_gateway.projection import schema
from tidegate_gateway.projection.snapshot import LaneRow, Part, Snapshot


def flow_status(view: Snapshot, flow: AppliedFlow, base_url: str) -> FlowStatus:
    counts = dict.fromkeys(Status, 0)
    rows = view.db.execute("SELECT status, count FROM counts WHERE flow_id = ?", (flow.id,))
    counts |= {Status(status): count for status, count in rows}
    counts[Status.RUNNING] = sum(lane.current is not None for lane in view.lanes(flow.id).values())
    counts[Status.QUEUED] = sum(map(view.count, view.waiting(flow)))
    delayed = subjects.delayed(flow.id)
    counts[Status.SCHEDULED] = view.untouched(flow.id, delayed, view.catalog.kept(delayed, flow.id))
    counts[Status.SKIPPED] += sum(view.untouched(flow.id, *found) for found in _skipped(view, flow))
    reason = view.why_inactive(flow)
    return FlowStatus(
        name=flow.name,
        active=reason is None,
        reason=reason,
        webhook=flow.definition.webhook,
        url=flow.url(base_url),
        waiting=counts[Status.QUEUED],
        next_run=None if reason else _next_run(view, flow),
        last_runtime=view.catalog.last_runtime(flow, view.lanes(flow.id).get(0, LaneRow()).state),
        counts=counts,
        definition=flow.definition,
    )


def _next_run(view: Snapshot, flow: AppliedFlow) -> datetime | None:
    table = view.catalog.timetable(flow)
    instant = table.next(datetime.now(UTC)) if table else None
    return instant.astimezone(table.zone) if table and instant else None


def _skipped(view: Snapshot, flow: AppliedFlow) -> Iterator[tuple[str, list[Range]]]:
    """Yields the skipped ticks and discarded triggers, which have no outcome to be counted by."""
    yield schema.skipped_ticks(subjects.tick_queue(flow.id)), [(0, END)]
    for queue, by_flow in view.catalog.dropped.items():
        if dropped := by_flow.get(Dropper(flow.name, flow.id)):
            yield queue, dropped


def webhook_parts(view: Snapshot, webhook: AppliedWebhook) -> Iterator[Part]:
    """Yields the triggers that wait for at least one flow, or for a flow to be attached."""
    flows = view.catalog.attached(webhook)
    for lane, queue in enumerate(view.catalog.webhook_queues(webhook)):
        left = [part[1:] for flow in flows for part in view.waiting_in(flow, lane, queue)]
        for part in ranges.merge(left) if flows else view.catalog.unclaimed(webhook, queue):
            yield Part(queue, *part)


def webhook_status(
    view: Snapshot, webhook: AppliedWebhook, base_url: str, refusals: list[Refusal]
) -> WebhookStatus:
    closed = view.catalog.closed.get(webhook.id)
    return WebhookStatus(
        name=webhook.name,
        url=webhook.url(base_url),
        needs_token=webhook.definition.token is not None,
        active=closed is None,
        reason=closed.reason if closed else None,
        flows=[flow.name for flow in view.catalog.attached(webhook)],
        waiting=sum(map(view.count, webhook_parts(view, webhook))),
        refusals=refusals,
    )
