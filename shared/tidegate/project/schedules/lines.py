"""Finds the instants of a line: times of day on some dates. Cron and weekday times become lines.

croniter finds the dates. Clock changes are handled here, because croniter fires twice in a
repeated hour and adds a run after a gap.
"""

import calendar
import re
from bisect import bisect_right
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from croniter import CroniterBadDateError, croniter

DAY = timedelta(days=1)
# 29 February falls on a given weekday at least once in 40 years.
_HORIZON_YEARS = 41


class Dates(NamedTuple):
    """Holds cron's last three fields, all of which must match. They use only lists, L and #."""

    days: str = "*"
    months: str = "*"
    weekdays: str = "*"
    only: Literal["", "first workday", "last workday"] = ""


class Line(NamedTuple):
    dates: Dates
    # The times of day are minutes since midnight, in ascending order.
    minutes: tuple[int, ...]
    # If true, times that a clock change skips are left out, and repeated ones are due twice.
    follows_real_time: bool = False


class Skips(NamedTuple):
    hours: frozenset[int] = frozenset()
    # Monday is 0.
    weekdays: frozenset[int] = frozenset()

    def cover(self, local: datetime) -> bool:
        return local.hour in self.hours or local.weekday() in self.weekdays


@lru_cache(maxsize=16384)
def next_date(dates: Dates, after: date) -> date | None:
    walk = croniter(
        f"0 0 {dates.days} {dates.months} {dates.weekdays}",
        datetime.combine(after, time()),
        day_or=False,
        max_years_between_matches=_HORIZON_YEARS,
    )
    try:
        while (found := walk.get_next(datetime).date()).year <= after.year + _HORIZON_YEARS:
            if not dates.only or found == _workday(found, dates.only == "first workday"):
                return found
    except CroniterBadDateError:
        pass
    return None


def _workday(within: date, first: bool) -> date:
    day = within.replace(day=1 if first else calendar.monthrange(within.year, within.month)[1])
    while day.weekday() >= calendar.SATURDAY:
        day += DAY if first else -DAY
    return day


def instants(local: datetime, zone: ZoneInfo, follows_real_time: bool = False) -> list[datetime]:
    """Returns when a naive time is due.

    Unless it follows real time, it is due exactly once: at the end of the gap if a clock change
    skips it, and on the first pass if one repeats it.
    """
    first, second = (local.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
    if first <= second:
        return [first, second] if follows_real_time and first != second else [first]
    if follows_real_time:
        return []
    offset = first.astimezone(zone).utcoffset()
    end_of_gap = second.replace(second=0, microsecond=0)
    while end_of_gap.astimezone(zone).utcoffset() != offset:
        end_of_gap += timedelta(minutes=1)
    return [end_of_gap]


@lru_cache(maxsize=256)
def _on_day(
    minutes: tuple[int, ...], follows_real_time: bool, day: date, zone: ZoneInfo, skips: Skips
) -> list[datetime]:
    clock_times = (datetime.combine(day, time(*divmod(minute, 60))) for minute in minutes)
    due = {i for local in clock_times for i in instants(local, zone, follows_real_time)}
    return sorted(instant for instant in due if not skips.cover(instant.astimezone(zone)))


def next_instant(line: Line, zone: ZoneInfo, skips: Skips, after: datetime) -> datetime | None:
    minutes = line.minutes
    if skips.hours:
        minutes = tuple(minute for minute in minutes if minute // 60 not in skips.hours)
    # The search starts yesterday, since a clock change at a day's end moves times into the next.
    day: date | None = after.astimezone(zone).date() - 2 * DAY
    while minutes and day and day.year <= after.year + _HORIZON_YEARS:
        day = next_date(line.dates, day)
        if day and day.weekday() not in skips.weekdays:
            due = _on_day(minutes, line.follows_real_time, day, zone, skips)
            if (index := bisect_right(due, after)) < len(due):
                return due[index]
    return None


@lru_cache(maxsize=16384)
def ever_due(line: Line, zone: ZoneInfo, skips: Skips) -> bool:
    """Is cached, because learning that a line is never due takes a walk through decades."""
    cron_days = re.findall(r"(?<!#)[0-6]", line.dates.weekdays)
    if cron_days and all((int(day) - 1) % 7 in skips.weekdays for day in cron_days):
        return False
    return next_instant(line, zone, skips, datetime(2001, 1, 1, tzinfo=UTC)) is not None
