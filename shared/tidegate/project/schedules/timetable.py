"""Finds a schedule's instants. The scheduler, the preview and `nextRun` share it, so they agree."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from typing import TypeVar

from tidegate.basics import times, units
from tidegate.basics.errors import Fault, Invalid
from tidegate.project.definitions import Schedule
from tidegate.project.schedules import cron, lines, weekday_times
from tidegate.project.schedules.lines import DAY, Line, Skips

T = TypeVar("T")

_MICROSECOND = timedelta(microseconds=1)
# An interval that has hit only skipped hours this often is taken to do so for ever.
_MAX_SKIPS = 1000
_LAST_YEAR = 9700

MAX_COUNTED = 100_000


class Timetable:
    def __init__(self, schedule: Schedule, default_zone: str, anchor: datetime) -> None:
        """`anchor` is where an interval counts from, unless the schedule has a `next_run`."""
        if sum(kind is not None for kind in (schedule.every, schedule.times, schedule.cron)) != 1:
            raise Invalid([Fault("", "a schedule has exactly one of every, times and cron")])
        self.zone = _read("timezone", times.zone, schedule.timezone or default_zone)
        weekdays = (_read("skip_days", weekday_times.weekday, day) for day in schedule.skip_days)
        self.skips = Skips(frozenset(schedule.skip_hours), frozenset(weekdays))
        self.first = times.parse(schedule.next_run, self.zone.key) if schedule.next_run else None
        self._anchor = (self.first or anchor).astimezone(UTC)
        self.interval = timedelta(seconds=units.seconds(schedule.every)) if schedule.every else None
        if self.interval and self.interval < timedelta(seconds=1):
            raise Invalid([Fault("every", "must be at least 1s")])
        self.lines: tuple[Line, ...] = ()
        if schedule.cron is not None:
            self.lines = _read("cron", cron.parse, schedule.cron)
        elif schedule.times is not None:
            self.lines = _read("times", weekday_times.parse, schedule.times)
        # `next_run` is taken as written, because a clock change may have moved the first run.
        written = schedule.next_run and times.clock_time(schedule.next_run)
        self._clock = written or self._anchor.astimezone(self.zone).replace(tzinfo=None)
        if any(self.skips):
            self._avoid_skips()

    def _avoid_skips(self) -> None:
        self.lines = tuple(one for one in self.lines if lines.ever_due(one, self.zone, self.skips))
        # No one chose this anchor, so if all its ticks are skipped it moves to an hour that is not.
        if self.interval and not self.first and self._next_regular(self._anchor) is None:
            for _ in range(7 * 24):
                if self.skips.cover(self._clock):
                    self._clock += timedelta(hours=1)
            self._anchor = lines.instants(self._clock, self.zone)[0]

    def next(self, after: datetime) -> datetime | None:
        after = after.astimezone(UTC)
        if self.first and after < self.first:
            if not self.skips.cover(self.first.astimezone(self.zone)):
                return self.first
            after = self.first
        return self._next_regular(after)

    def following(self, after: datetime) -> Iterator[datetime]:
        instant = self.next(after)
        while instant:
            yield instant
            instant = self.next(instant)

    def passed(self, after: datetime, now: datetime) -> Iterator[datetime]:
        """Yields the instants that have come since then, as far as they are counted."""
        return islice(takewhile(lambda instant: instant <= now, self.following(after)), MAX_COUNTED)

    def between(self, start: datetime, end: datetime) -> Iterator[datetime]:
        """Yields the instants from start to end inclusive, even those before `next_run`."""
        instant = self._next_regular(start - _MICROSECOND)
        while instant and instant <= end:
            yield instant
            instant = self._next_regular(instant)

    def before(self, instant: datetime) -> datetime | None:
        window = timedelta(seconds=1)
        while window.days < 50 * 365:
            if earlier := list(self.between(instant - window, instant - _MICROSECOND)):
                return earlier[-1]
            window *= 2
        return None

    def _next_regular(self, after: datetime) -> datetime | None:
        if after.year >= _LAST_YEAR:
            return None
        if self.interval is None:
            found = (lines.next_instant(line, self.zone, self.skips, after) for line in self.lines)
            return min(filter(None, found), default=None)
        for _ in range(_MAX_SKIPS):
            instant = self._next_by_interval(self.interval, after)
            local = instant.astimezone(self.zone)
            if not self.skips.cover(local):
                return instant
            if instant.year >= _LAST_YEAR:
                break
            # The search skips only to the end of the half hour, as some clocks change by that much.
            into = timedelta(0, local.second, local.microsecond, minutes=local.minute % 30)
            after = instant - into + timedelta(minutes=30) - _MICROSECOND
        return None

    def _next_by_interval(self, interval: timedelta, after: datetime) -> datetime:
        """Returns the interval's next instant, counted from the anchor so that nothing drifts."""
        count = (after - self._anchor) // interval
        if interval % DAY:
            return self._anchor + (count + 1) * interval
        clock_times = (self._clock + (count + n) * interval for n in range(3))
        nearby = (lines.instants(local, self.zone)[0] for local in clock_times)
        return next(instant for instant in nearby if instant > after)


def _read(key: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise Invalid([Fault(key, str(error))]) from None
