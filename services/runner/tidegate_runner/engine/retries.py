"""Works out when a failed trigger is tried again."""

from datetime import datetime, timedelta

from tidegate.basics import units
from tidegate.project.definitions import Retry

DEFAULT_ATTEMPTS = 5
_JITTER = 0.25
# This caps the wait that a server asks for. Without `for`, it could hold a trigger for years.
_LONGEST_ASKED_WAIT = units.seconds("24h")


def next_try(
    retry: Retry, retries: int, since: datetime, now: datetime, chance: float, least_wait: float = 0
) -> datetime | None:
    """Returns None if no try is left. `since` is the first failure, and `chance` is from 0 to 1."""
    attempts = retry.attempts or (None if retry.for_ else DEFAULT_ATTEMPTS)
    deadline = since + timedelta(seconds=units.seconds(retry.for_)) if retry.for_ else None
    if (attempts and retries + 1 >= attempts) or (deadline and now >= deadline):
        return None
    shortest = units.seconds(retry.delay)
    longest = max(units.seconds(retry.max_delay), shortest)
    # Jitter only lengthens a wait, so the base stays far enough below the cap to leave it room.
    base = max(min(shortest * 2 ** min(retries, 60), longest / (1 + _JITTER)), shortest)
    jitter = base * _JITTER * chance
    due = now + timedelta(seconds=min(base + jitter, longest))
    if least_wait:
        asked = least_wait if deadline else min(least_wait, _LONGEST_ASKED_WAIT)
        earliest = now + timedelta(seconds=asked)
        if deadline and earliest > deadline:
            return None
        due = max(due, earliest + timedelta(seconds=jitter))
    return min(due, deadline) if deadline else due
