"""Computes the status of flows and webhooks from the projection."""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain

from tidegate.basics import ranges, wall_clock
from tidegate.basics.ranges import END, Range
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.catalog import Dropper
from tidegate.model.events import AppliedFlow, AppliedWebhook
from tidegate.replies import FlowStatus, Refusal, RunStatus, WebhookStatus
from tidegate_gateway.projection import runs, schema, unfinished
from tidegate_gateway.projection.snapshot import Part, Snapshot


def flow_status(view: Snapshot, flow: AppliedFlow, base_url: str) -> FlowStatus:
    counts = dict.fromkeys(Status, 0)
    rows = view.db.execute("SELECT status, count FROM counts WHERE flow_id = ?", (flow.id,))
    counts |= {Status(status): count for status, count in rows}
    counts[Status.RUNNING] = len(view.running(flow.id))
    counts[Status.QUEUED] = unfinished.count(view, flow)
    delayed = subjects.delayed(flow.id)
    counts[Status.SCHEDULED] = view.untouched(flow.id, delayed, view.catalog.kept(delayed, flow.id))
    paused = view.db.execute(
        "SELECT count(*) FROM pauses WHERE flow_id = ?", (flow.id,)
    ).fetchone()[0]
    counts[Status.SCHEDULED] += paused
    counts[Status.SKIPPED] += sum(view.untouched(flow.id, *found) for found in _skipped(view, flow))
    reason = view.why_inactive(flow)
    return FlowStatus(
        name=flow.name,
        active=reason is None,
        reason=reason,
        webhook=flow.definition.webhook,
        topic=flow.definition.topic,
        url=flow.url(base_url),
        waiting=counts[Status.QUEUED],
        held=len(unfinished.held(view, flow)),
        retrying=unfinished.retrying(view, flow),
        paused=paused,
        next_run=None if reason else _next_run(view, flow),
        last_runtime=view.catalog.last_runtime(flow, view.state(flow, 0)),
        counts=counts,
        definition=flow.definition,
    )


def last_run(view: Snapshot, flow: AppliedFlow) -> RunStatus | None:
    """Returns the latest run that has ended, unless an earlier flow of this name made it."""
    row = view.db.execute(
        "SELECT id, flow_id FROM runs INDEXED BY runs_by_flow"
        " WHERE flow = ? AND id IS NOT NULL AND finished_at IS NOT NULL ORDER BY seq DESC LIMIT 1",
        (flow.name,),
    ).fetchone()
    return runs.status(view, row["id"]) if row and row["flow_id"] == flow.id else None


def _next_run(view: Snapshot, flow: AppliedFlow) -> datetime | None:
    table = view.catalog.timetable(flow)
    instant = table.next(wall_clock.now()) if table else None
    return instant.astimezone(table.zone) if table and instant else None


def _skipped(view: Snapshot, flow: AppliedFlow) -> Iterator[tuple[str, list[Range]]]:
    """Yields the skipped ticks and discarded triggers, which have no outcome to be counted by."""
    yield schema.skipped_ticks(subjects.tick_queue(flow.id)), [(0, END)]
    for queue, by_flow in view.catalog.dropped.items():
        if dropped := by_flow.get(Dropper(flow.name, flow.id)):
            yield queue, dropped


def unclaimed(view: Snapshot, webhook: AppliedWebhook, queue: str) -> list[Part]:
    return [Part(queue, *part) for part in view.catalog.unclaimed(webhook, queue)]


def _waiting(view: Snapshot, webhook: AppliedWebhook, lane: int) -> int:
    """Counts the triggers that wait for at least one flow, or for a flow to be attached."""
    flows, queue = view.catalog.attached(webhook), subjects.webhook_queue(webhook.id, lane)
    if len(flows) == 1:
        return unfinished.count(view, flows[0], [(lane, queue)])
    if not flows:
        return sum(map(view.count, unclaimed(view, webhook, queue)))
    unread = {flow.id: [part[1:] for part in view.unread(flow, lane, queue)] for flow in flows}
    merged = ranges.merge(chain(*unread.values()))
    passed = {flow.id: set(unfinished.passed(view, flow, queue)) for flow in flows}
    running = {flow.id: {seq for q, seq in view.running(flow.id) if q == queue} for flow in flows}

    def waits_for(flow_id: str, seq: int) -> bool:
        is_left = seq in passed[flow_id] or ranges.cover(unread[flow_id], seq)
        return is_left and seq not in running[flow_id]

    # The ranges are counted whole, and then each trigger that they get wrong is put right.
    count = sum(view.count(Part(queue, *part)) for part in merged)
    for seq in set(chain(*passed.values(), *running.values())):
        count += any(waits_for(flow.id, seq) for flow in flows) - ranges.cover(merged, seq)
    return count


def webhook_status(
    view: Snapshot, webhook: AppliedWebhook, base_url: str | None, refusals: list[Refusal]
) -> WebhookStatus:
    closed = view.catalog.closed.get(webhook.id)
    flows = view.catalog.flows.values() if webhook.name in view.catalog.awaited else ()
    return WebhookStatus(
        name=webhook.name,
        url=base_url and webhook.url(base_url),
        needs_token=webhook.definition.token is not None,
        active=closed is None,
        reason=closed.reason if closed else None,
        flows=[flow.name for flow in view.catalog.attached(webhook)],
        waiting=sum(_waiting(view, webhook, lane) for lane in range(webhook.lanes)),
        refusals=refusals,
        awaited_by=[flow.name for flow in flows if webhook.name in flow.definition.awaited],
    )
