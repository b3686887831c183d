"""Parses times and time zones as people write them, and recognises wrong clocks."""

from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from tidegate.basics import wall_clock
from tidegate.basics.errors import suggest

CLOCK_SLACK = timedelta(seconds=wall_clock.SLACK_SECONDS)


def is_from_wrong_clock(stamp: datetime, now: datetime) -> bool:
    """Tells whether a past event is stamped further in the future than drift can explain."""
    return stamp > now + CLOCK_SLACK


def zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name[:100])
    except (ZoneInfoNotFoundError, ValueError, OSError):
        message = f'"{name[:50]}" is not a time zone such as "Europe/Berlin"'
        raise ValueError(message + suggest(name, _zone_names())) from None


_zone_names = cache(available_timezones)


def month(now: datetime, zone: str) -> tuple[str, datetime]:
    """Returns the name of the calendar month in this zone, such as 2026-03, and its start."""
    start = now.astimezone(ZoneInfo(zone)).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return f"{start:%Y-%m}", start


def parse(text: str, zone: str = "UTC") -> datetime:
    """Parses ISO 8601 and returns it in UTC. A time without an offset is read in `zone`."""
    try:
        time = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(
            f'"{text[:50]}" is not a time such as 2026-03-01T12:00 or 2026-03-01T12:00:00+01:00'
        ) from None
    if not 1900 <= time.year <= 9000:
        raise ValueError(f'"{text}" is not between the years 1900 and 9000')
    return (time if time.tzinfo else time.replace(tzinfo=ZoneInfo(zone))).astimezone(UTC)


def clock_time(text: str) -> datetime | None:
    """Returns a text that `parse` accepts as a naive time, or None if it has an offset."""
    time = datetime.fromisoformat(text.strip().upper())
    return None if time.tzinfo else time
