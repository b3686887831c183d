"""Tells whether a trigger still waits for a flow, and what for."""

import sqlite3
from datetime import datetime
from typing import NamedTuple

from tidegate.basics import ranges
from tidegate.model import keys, subjects
from tidegate.model.catalog import ignores_switch, starts_run
from tidegate.model.events import AppliedFlow
from tidegate.model.subjects import Lane
from tidegate.project.definitions import awaits
from tidegate_gateway.projection import unfinished
from tidegate_gateway.projection.snapshot import Snapshot, moment
from tidegate_gateway.projection.unfinished import Key


class Wait(NamedTuple):
    what: str
    # Nothing more will happen until someone acts.
    stopped: bool = False
    held: bool = False
    retry_at: datetime | None = None
    behind: str | None = None


def of(
    view: Snapshot,
    flow: AppliedFlow,
    lane: Lane,
    trigger: sqlite3.Row,
    cycle: sqlite3.Row | None,
    count_ahead: bool,
) -> Wait | None:
    """Returns None if the flow has passed the trigger. `cycle` is its last one in that flow."""
    queue, seq = trigger["subject"], trigger["seq"]
    unread = view.backlog(flow, lane.number, queue)
    key = unfinished.key_of(view, flow, queue, seq, trigger["key"])
    passed = key and seq <= key.last and ranges.cover(view.catalog.kept(queue, flow.id), seq)
    if not (passed or seq in unread):
        return None
    is_first = key is not None and key.first == seq
    held = is_first and key is not None and unfinished.is_held(view, flow, queue, key.failure)
    if not ignores_switch(queue) and (reason := view.why_inactive(flow)):
        return Wait(f'flow "{flow.name}" to be activated ({reason})', stopped=True, held=held)
    if held:
        return Wait("someone to retry or discard it; it holds its key", stopped=True, held=True)
    released = is_first and key and key.failure and view.catalog.is_released(flow, key.failure)
    if cycle and cycle["retry_at"] and not released:
        retry_at = moment(cycle["retry_at"])
        return Wait(f"a retry at {retry_at.isoformat(timespec='seconds')}", retry_at=retry_at)
    gathering = flow.definition.gathering if subjects.queue_kind(queue) == "webhook" else None
    first = unfinished.holding_all(view, flow, queue) or key
    if first and first.first < seq and (first.failure or not gathering):
        return _behind(view, flow, queue, first)
    if not (key and key.failure) and is_saturated(view, flow, lane.number, queue):
        return Wait(f"fewer than {keys.MAX_RETRYING:,} of the flow's keys to wait for a retry")
    if gathering and starts_run(flow, queue) and not (trigger["leg"] or (key and key.failure)):
        return Wait(f"{awaits(gathering)}; then its turn")
    ahead = _ahead(view, flow, lane, queue, seq) if count_ahead and not passed else 0
    return Wait(_for_its_turn(view, flow, queue, ahead))


def without_reason(what: str) -> str:
    """Cuts off the brackets, which say why a flow has stopped or what trouble Tidegate has."""
    return what.partition(" (")[0]


def _behind(view: Snapshot, flow: AppliedFlow, queue: str, key: Key) -> Wait:
    row = view.db.execute("SELECT id FROM triggers WHERE seq = ?", (key.first,)).fetchone()
    if row is None or not ranges.cover(view.catalog.kept(queue, flow.id), key.first):
        return Wait("earlier triggers of its key")
    if unfinished.is_held(view, flow, queue, key.failure):
        return Wait(f"trigger {row[0]}, which holds its key", stopped=True, behind=row[0])
    retried = ", which is being retried" if key.failure and key.failure.retry_at else ""
    return Wait(f"trigger {row[0]} of its key{retried}", behind=row[0])


def is_saturated(view: Snapshot, flow: AppliedFlow, lane: int, queue: str) -> bool:
    """Tells whether the lane takes no new key, as too many of its keys wait for a retry."""
    webhook = view.catalog.webhook_of(flow)
    if webhook is None or subjects.queue_kind(queue) != "webhook":
        return False
    most = keys.share(keys.MAX_RETRYING, webhook.definition.lanes, lane)
    return (
        view.once(("retrying", flow.id, queue), lambda: unfinished.retrying(view, flow, queue))
        >= most
    )


def _ahead(view: Snapshot, flow: AppliedFlow, lane: Lane, queue: str, seq: int) -> int:
    ahead = view.backlog(flow, lane.number, queue).ahead_of(seq)
    if flow.definition.concurrency is None:
        webhook = view.catalog.webhook_of(flow)
        if not (webhook and webhook.definition.key and subjects.queue_kind(queue) == "webhook"):
            # Without keys, a trigger that has failed is ahead of all others.
            ahead += unfinished.count_passed(view, flow, lane.number, queue)
        # So is a cycle in progress from another of the lane's queues.
        others = (source for source, _ in view.running(flow.id) if source != queue)
        ahead += any(subjects.queue_lane(source) == lane.number for source in others)
    return ahead


def _for_its_turn(view: Snapshot, flow: AppliedFlow, queue: str, ahead: int) -> str:
    plan = view.catalog.general.plan_for(flow.definition)
    if ahead > 0:
        return f"{ahead} earlier trigger{'s' if ahead > 1 else ''}"
    if not starts_run(flow, queue):
        return "the flow's next tick"
    if plan and plan.monthly_runs is not None and not plan.metered:
        return "a runner, or next month if the plan's runs are used up"
    return "its turn under the throttle" if flow.definition.throttle else "a runner"
