"""Keeps and reads each flow's cycles, failures and waiting times by period, for the charts."""

import json
import sqlite3
from typing import NamedTuple

from tidegate.basics import wall_clock
from tidegate.model.events import Outcome
from tidegate_gateway.projection.snapshot import Snapshot

MINUTE, HALF_HOUR = 60, 1800
# Periods of each width are kept for this many seconds.
_KEPT = {MINUTE: 2 * 3600, HALF_HOUR: 8 * 86400}
_ADD = (
    "INSERT INTO activity VALUES (?,?,?,?,?,?,?,?) ON CONFLICT (width, start, flow_id)"
    " DO UPDATE SET cycles = cycles + excluded.cycles, failed = failed + excluded.failed,"
    " waits = waits + excluded.waits, waited = waited + excluded.waited,"
    " longest = max(longest, excluded.longest)"
)


class Period(NamedTuple):
    start: int
    cycles: int = 0
    failed: int = 0
    # This many cycles were first attempts. They waited for these seconds in all, and at most.
    waits: int = 0
    waited: float = 0
    longest: float = 0


class Tally:
    """Gathers the cycles of one transaction, so that each flow's rows are written once."""

    def __init__(self) -> None:
        self._cycles: dict[tuple[int, str], list[Outcome]] = {}
        self._pruned = 0

    def note(self, flow_id: str, cycles: list[Outcome]) -> None:
        if cycles:
            minute = int(cycles[-1].finished_at.timestamp()) // MINUTE * MINUTE
            self._cycles.setdefault((minute, flow_id), []).extend(cycles)

    def write(self, db: sqlite3.Connection) -> None:
        gathered, self._cycles = self._cycles, {}
        for (minute, flow_id), cycles in gathered.items():
            failed = sum(one.error is not None for one in cycles)
            waits = [_waited(one) for one in cycles if one.attempt == 1]
            sums = (len(cycles), failed, len(waits), sum(waits), max(waits, default=0))
            db.executemany(_ADD, [(w, minute // w * w, flow_id, *sums) for w in _KEPT])
            # A runner whose clock is ahead must not empty the charts.
            if (now := min(minute, int(wall_clock.seconds()) // MINUTE * MINUTE)) > self._pruned:
                self._pruned = now
                limits = [(width, now - kept) for width, kept in _KEPT.items()]
                db.executemany("DELETE FROM activity WHERE width = ? AND start < ?", limits)


def _waited(cycle: Outcome) -> float:
    """A delay or a pause is meant, so the wait counts from its end."""
    due = cycle.woken_at or cycle.due_at
    ready = max(cycle.received_at, due) if due else cycle.received_at
    return max((cycle.started_at - ready).total_seconds(), 0)


def periods(view: Snapshot, flow_id: str | None, step: int, count: int, now: float) -> list[Period]:
    """Returns the last `count` periods of `step` seconds, oldest first, of one flow or of all."""
    width = HALF_HOUR if step % HALF_HOUR == 0 else MINUTE
    end = (int(now) // step + 1) * step
    first = end - count * step
    starts = json.dumps(list(range(first, end, width)))
    rows = view.db.execute(
        "SELECT start / :step * :step, sum(cycles), sum(failed), sum(waits), sum(waited),"
        " max(longest) FROM json_each(:starts) CROSS JOIN activity"
        f" WHERE width = :width AND start = value{' AND flow_id = :flow' if flow_id else ''}"
        " GROUP BY 1",
        {"step": step, "starts": starts, "width": width, "flow": flow_id},
    )
    found = {row[0]: Period(*row) for row in rows}
    return [found.get(start) or Period(start) for start in range(first, end, step)]
