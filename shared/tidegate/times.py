"""Points in time as people write them."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo


def parse(text: str, zone: str = "UTC") -> datetime:
    """ISO 8601, in UTC. A time without an offset is read in `zone`."""
    try:
        time = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise ValueError(
            f'"{text[:50]}" is not a time such as 2026-03-01T12:00 or 2026-03-01T12:00:00+01:00'
        ) from None
    if not 1900 <= time.year <= 9000:
        raise ValueError(f'"{text}" is not between the years 1900 and 9000')
    return (time if time.tzinfo else time.replace(tzinfo=ZoneInfo(zone))).astimezone(UTC)
