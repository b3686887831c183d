"""Counts waiting, paused and parked triggers for the metrics, the doctor and the console."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tidegate.basics import ranges, wall_clock
from tidegate.model.events import AppliedFlow, AppliedWebhook
from tidegate_gateway.projection import unfinished, waits
from tidegate_gateway.projection.snapshot import Snapshot


class Backlog(NamedTuple):
    waiting: int
    # This leaves out the triggers of held keys, since those are reported as held.
    oldest_seconds: float
    inactive_because: str | None
    running: int
    # These two count keys.
    held: int
    retrying: int
    # A lane takes no new key, because too many wait for a retry.
    saturated: bool


def of(view: Snapshot, flow: AppliedFlow) -> Backlog:
    waiting, held = unfinished.count(view, flow), unfinished.held(view, flow)
    oldest = now = wall_clock.seconds()
    running = {seq for _, seq in view.running(flow.id)}
    left_out = running | {key.first for key in held}
    for lane, queue in view.queues(flow) if waiting else ():
        for seq in _first_waiting(view, flow, lane, queue, left_out):
            query = "SELECT max(received_at, coalesce(due_at, 0)) FROM triggers WHERE seq = ?"
            oldest = min([oldest, *(row[0] for row in view.db.execute(query, (seq,)))])
    age, retrying = now - oldest, unfinished.retrying(view, flow)
    saturated = retrying > 0 and any(waits.is_saturated(view, flow, *q) for q in view.queues(flow))
    inactive_because = view.why_inactive(flow)
    return Backlog(waiting, age, inactive_because, len(running), len(held), retrying, saturated)


def _first_waiting(
    view: Snapshot, flow: AppliedFlow, lane: int, queue: str, left_out: set[int]
) -> Iterator[int]:
    """Yields the oldest that waits among the unfinished keys, and among the triggers past them."""
    if unfinished.holding_all(view, flow, queue):
        return
    kept = view.catalog.kept(queue, flow.id)
    query = "SELECT first FROM unfinished WHERE flow_id = ? AND queue = ? ORDER BY first"
    firsts = (seq for (seq,) in view.db.execute(query, (flow.id, queue)))
    yield from islice((seq for seq in firsts if seq not in left_out and ranges.cover(kept, seq)), 1)
    query = (
        "SELECT seq FROM queues JOIN triggers ON queue = queues.id"
        " WHERE subject = ? AND seq > ? AND seq <= ? ORDER BY seq"
    )
    parts = view.unread(flow, lane, queue)
    unread = (seq for part in parts for (seq,) in view.db.execute(query, part))
    yield from islice((seq for seq in unread if seq not in left_out), 1)


def of_all(view: Snapshot) -> dict[str, Backlog]:
    return {name: of(view, flow) for name, flow in view.catalog.flows.items()}


def held(view: Snapshot) -> dict[str, int]:
    """Counts the held keys of each flow that has any."""
    flows = unfinished.failing_flows(view)
    counts = ((flow.name, len(unfinished.held(view, flow))) for flow in flows)
    return {name: count for name, count in sorted(counts) if count}


def parked(view: Snapshot) -> dict[str, int]:
    rows = view.db.execute(
        "SELECT flow, count(*) FROM cycles INDEXED BY cycles_parked WHERE parked = 1 GROUP BY flow"
    )
    return {flow: count for flow, count in rows if flow in view.catalog.flows}


def paused(view: Snapshot) -> dict[str, int]:
    """Counts the triggers in a `sleep` or a `wait_for`, for every flow."""
    counts = dict(view.db.execute("SELECT flow_id, count(*) FROM pauses GROUP BY flow_id"))
    return {name: counts.get(flow.id, 0) for name, flow in view.catalog.flows.items()}


def lack_their_key(view: Snapshot, webhook: AppliedWebhook, latest: int = 20) -> bool:
    """Tells whether none of the latest deliveries has a key."""
    query = (
        "SELECT seq, key FROM triggers WHERE queue = (SELECT id FROM queues WHERE subject = ?)"
        " AND ordinal IS NOT NULL ORDER BY seq DESC LIMIT ?"
    )
    queues = view.catalog.webhook_queues(webhook)
    rows = sorted(tuple(row) for q in queues for row in view.db.execute(query, (q, latest)))
    return len(rows) >= latest and not any(key for _, key in rows[-latest:])
