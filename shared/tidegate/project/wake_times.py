"""Reads the time at which a pause ends."""

import contextlib
import re
from datetime import datetime, timedelta

from tidegate.basics import times, units

LONGEST = timedelta(days=366)
# Other durations must be more than zero, but a computed wait may come out at nothing.
_NO_TIME = re.compile(r"\s*0+(\.0+)?\s*(ms|s|m|h|d)\s*")
# Python would read a count such as 20270101 as a date.
_NUMBER = re.compile(r"[\d\s.]*")


def parse(text: str, now: datetime, zone: str) -> datetime:
    """Takes a duration from now, or a time. One without an offset is read in `zone`."""
    until = now if _NO_TIME.fullmatch(text) else None
    with contextlib.suppress(ValueError):
        until = now + timedelta(seconds=units.seconds(text))
    with contextlib.suppress(ValueError):
        until = until or (None if _NUMBER.fullmatch(text) else times.parse(text, zone))
    if until is None:
        raise ValueError(
            f'"{text[:50]}" is neither a duration such as "90m", with one of ms, s, m, h and d, '
            f"nor a time such as 2027-03-01T12:00:00+01:00, within {LONGEST.days} days"
        )
    if until > now + LONGEST:
        raise ValueError(f'"{text[:50]}" is more than {LONGEST.days} days ahead')
    return until
