"""Computes the overview's charts, which have one bar for each of the last 60 minutes."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from tidegate_gateway.monitoring.backlog_history import MINUTES
from tidegate_gateway.projection.snapshot import Snapshot


class Chart(NamedTuple):
    title: str
    kind: str
    figure: int
    caption: str
    # There is one value for each minute, oldest first.
    values: list[int]


def _series(by_minute: Mapping[int, int]) -> list[int]:
    now = int(time.time()) // 60
    return [by_minute.get(minute, 0) for minute in range(now - MINUTES + 1, now + 1)]


def overview(view: Snapshot, backlog: int, peaks: Mapping[int, int]) -> list[Chart]:
    rows = view.db.execute(
        "SELECT * FROM minutes WHERE minute > ?", (time.time() // 60 - MINUTES,)
    ).fetchall()
    cycles, failed = (_series({row[0]: row[column] for row in rows}) for column in (1, 2))
    return [
        Chart("Throughput", "good", sum(cycles), "cycles in the last hour", cycles),
        Chart("Backlog", "busy", backlog, "triggers wait now", _series(peaks)),
        Chart("Errors", "bad", sum(failed), "failed cycles in the last hour", failed),
    ]
