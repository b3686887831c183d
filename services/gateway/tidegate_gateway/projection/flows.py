"""The status of flows and webhooks."""

from datetime import UTC, datetime

from tidegate import subjects
from tidegate.events import AppliedFlow, AppliedWebhook
from tidegate.replies import FlowStatus, Refusal, WebhookStatus
from tidegate.schedules import timetable
from tidegate.statuses import Status
from tidegate_gateway.projection import schema
from tidegate_gateway.projection.snapshot import END, LaneRow, Snapshot, Span


def flow_status(view: Snapshot, flow: AppliedFlow, base_url: str) -> FlowStatus:
    counts = dict.fromkeys(Status, 0)
    rows = view.db.execute("SELECT status, count FROM counts WHERE flow_id = ?", (flow.id,))
    counts |= {Status(status): count for status, count in rows}
    counts[Status.RUNNING] = sum(lane.current is not None for lane in view.lanes(flow.id).values())
    counts[Status.QUEUED] = sum(map(view.count, view.waiting(flow)))
    counts[Status.SCHEDULED] = view.db.execute(
        "SELECT count(*) FROM queues JOIN triggers ON queue = queues.id WHERE subject = ?",
        (subjects.delayed(flow.id),),
    ).fetchone()[0]
    for discard in view.catalog.discards:
        if discard.flow_id == flow.id:
            span = Span(discard.queue, discard.after, discard.until or END)
            counts[Status.SKIPPED] += view.count(span)
    counts[Status.SKIPPED] += view.count(
        Span(schema.skipped_ticks(subjects.tick_queue(flow.id)), 0)
    )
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
    table = timetable.of(flow, view.catalog.timezone)
    instant = table.next(datetime.now(UTC)) if table else None
    return instant.astimezone(table.zone) if table and instant else None


def webhook_spans(view: Snapshot, webhook: AppliedWebhook) -> list[Span]:
    """What waits for at least one flow, or for a flow to be attached."""
    spans = [span for flow in view.catalog.attached(webhook) for span in view.waiting(flow)]
    return [
        min((s for s in spans if s.queue == q), default=Span(q, webhook.places.get(q, 0)))
        for q in view.catalog.webhook_queues(webhook)
    ]


def webhook_status(
    view: Snapshot, webhook: AppliedWebhook, base_url: str, refusals: list[Refusal]
) -> WebhookStatus:
    return WebhookStatus(
        name=webhook.name,
        url=webhook.url(base_url),
        needs_token=webhook.definition.token is not None,
        active=True,
        flows=[flow.name for flow in view.catalog.attached(webhook)],
        waiting=sum(map(view.count, webhook_spans(view, webhook))),
        refusals=refusals,
    )
