"""Tells the time of day, and is not misled when this machine's clock or the broker's jumps.

While the two disagree, time goes on from when they last agreed. A wrong clock would otherwise end
pauses early, time retries for another day, and purge history.
"""

import time
from datetime import UTC, datetime
from functools import partial

# Clocks that differ by more than this do not merely drift: one of them is wrong.
SLACK_SECONDS = 60
# Nobody can set this clock. Linux's monotonic one would stand still while the machine sleeps.
_steady = partial(time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class _State:
    # This is the time of day at which the steady clock began, once it is known.
    origin: float | None = None
    is_in_doubt = False


def seconds() -> float:
    own = time.time()
    if (origin := _State.origin) is None:
        return own
    return own if abs(own - (believed := origin + _steady())) <= SLACK_SECONDS else believed


def now() -> datetime:
    return datetime.fromtimestamp(seconds(), UTC)


def compare(brokers: datetime) -> float:
    """Returns by how many seconds this machine is ahead of the broker, or zero if they agree."""
    own, theirs = time.time(), brokers.timestamp()
    _State.is_in_doubt = abs(own - theirs) > SLACK_SECONDS
    if not _State.is_in_doubt:
        _State.origin = own - _steady()
    elif _State.origin is None:
        # Nothing says which one is right, and acting late does less harm than acting early.
        _State.origin = min(own, theirs) - _steady()
    return own - theirs if _State.is_in_doubt else 0


def is_in_doubt() -> bool:
    return _State.is_in_doubt or abs(seconds() - time.time()) > SLACK_SECONDS / 2


def origin() -> float | None:
    return _State.origin


def adopt(parents_origin: float | None) -> None:
    """Makes a worker, which has no broker to compare with, tell the time as its runner does."""
    _State.origin = parents_origin
