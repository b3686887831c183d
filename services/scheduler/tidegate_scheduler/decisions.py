"""Decides which of a schedule's past instants run and which are skipped. It reads no clock."""

from collections import deque
from datetime import datetime, timedelta
from typing import NamedTuple

from tidegate.project.schedules.timetable import MAX_COUNTED, Timetable

MAX_CAUGHT_UP = 1000
OVERLAP = "an earlier tick was still waiting for its run"
MISSED = "missed while no scheduler could work"
# A tick that this scheduler was there for is still on time this long after its instant.
_GRACE = timedelta(seconds=60)


class Tick(NamedTuple):
    due_at: datetime
    ticks: int = 1
    skipped_because: str | None = None
    through: datetime | None = None


def decide(
    table: Timetable,
    missed: str,
    cursor: datetime,
    now: datetime,
    working_since: datetime,
    one_waits: bool,
) -> list[Tick]:
    """Returns the ticks after `cursor`, which is the last instant that is already dealt with."""
    latest = deque(enumerate(table.passed(cursor, now), 1), MAX_CAUGHT_UP + 1)
    if not latest:
        return []
    count, last = latest[-1]
    on_time = last >= max(working_since, now - _GRACE)
    overlap = OVERLAP if one_waits else None
    if missed == "once" or (count == 1 and on_time):
        ticks = [Tick(last, count, overlap)]
    elif missed == "skip" and on_time:
        ticks = [Tick(latest[-2][1], count - 1, MISSED), Tick(last, 1, overlap)]
    elif missed == "skip":
        ticks = [Tick(last, count, MISSED)]
    else:
        ticks = [Tick(instant) for _, instant in latest]
        if count > MAX_CAUGHT_UP:
            ticks[0] = Tick(latest[0][1], latest[0][0], MISSED)
    if count == MAX_COUNTED:
        ticks[-1] = ticks[-1]._replace(through=now)
    return ticks
