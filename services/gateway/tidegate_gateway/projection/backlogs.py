"""Counts waiting and parked triggers for the metrics, the doctor and the console."""

import time
from typing import NamedTuple

from tidegate.model.events import AppliedFlow
from tidegate_gateway.projection.snapshot import Snapshot


class Backlog(NamedTuple):
    waiting: int
    oldest_seconds: float
    inactive_because: str | None


def of(view: Snapshot, flow: AppliedFlow) -> Backlog:
    waiting, oldest = 0, time.time()
    for part in view.waiting(flow):
        if count := view.count(part):
            first = view.db.execute(
                "SELECT max(received_at, coalesce(due_at, 0)) FROM queues JOIN triggers"
                " ON queue = queues.id WHERE subject = ? AND seq > ? ORDER BY seq LIMIT 1",
                part[:2],
            ).fetchone()
            waiting, oldest = waiting + count, min(oldest, first[0])
    return Backlog(waiting, time.time() - oldest if waiting else 0, view.why_inactive(flow))


def of_all(view: Snapshot) -> dict[str, Backlog]:
    return {name: of(view, flow) for name, flow in view.catalog.flows.items()}


def parked(view: Snapshot) -> dict[str, int]:
    rows = view.db.execute(
        "SELECT flow, count(*) FROM cycles INDEXED BY cycles_by_status"
        " WHERE status = 'ERROR' AND status != 'SUCCESS' AND parked = 1 GROUP BY flow"
    )
    return {flow: count for flow, count in rows if flow in view.catalog.flows}
