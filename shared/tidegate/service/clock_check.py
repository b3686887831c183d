"""Notices a wrong clock, by comparing this process's with the broker's."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta

from tidegate.basics.times import CLOCK_SLACK
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate.store.troubles import Holdup, Trouble

_EVERY_SECONDS = 10


async def skew(log: Log) -> timedelta:
    """Returns how far this clock is ahead of the broker's, or zero if the two roughly agree."""
    theirs = (await log.info(streams.DEFINITIONS)).ts
    ahead = datetime.now(UTC) - theirs
    return ahead if abs(ahead) > CLOCK_SLACK else timedelta()


async def watch(log: Log, service: str) -> None:
    with Holdup() as holdup:
        while True:
            # An outage is not reported here, because the jobs that it holds up report it.
            with contextlib.suppress(Unavailable):
                holdup.set(_trouble(service, ahead) if (ahead := await skew(log)) else None)
            await asyncio.sleep(_EVERY_SECONDS)


def _trouble(service: str, ahead: timedelta) -> Trouble:
    minutes, side = abs(ahead.total_seconds()) / 60, "ahead of" if ahead.days >= 0 else "behind"
    return Trouble(
        "a clock is wrong",
        f"that of the {service} is {minutes:.0f} min {side} the broker's",
        "set the clocks with NTP; schedules and throttles then resume by themselves",
    )
