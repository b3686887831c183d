"""When a failed trigger is tried again."""

from datetime import datetime, timedelta

from tidegate import units
from tidegate.definitions import Retry

DEFAULT_ATTEMPTS = 5
_JITTER = 0.25


def next_try(
    retry: Retry, retries: int, since: datetime, now: datetime, chance: float
) -> datetime | None:
    """`retries` have been made since the first failure. `chance` is between 0 and 1."""
    attempts = retry.attempts or (None if retry.for_ else DEFAULT_ATTEMPTS)
    deadline = since + timedelta(seconds=units.seconds(retry.for_)) if retry.for_ else None
    if (attempts and retries + 1 >= attempts) or (deadline and now >= deadline):
        return None
    shortest = units.seconds(retry.delay)
    longest = max(units.seconds(retry.max_delay), shortest)
    # The jitter goes upwards, so it starts from below the cap.
    base = max(min(shortest * 2 ** min(retries, 60), longest / (1 + _JITTER)), shortest)
    due = now + timedelta(seconds=min(base * (1 + _JITTER * chance), longest))
    return min(due, deadline) if deadline else due
