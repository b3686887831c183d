"""Compares this process's clock with the broker's, and reports a difference."""

import asyncio
import contextlib
import itertools

from tidegate.basics import wall_clock
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate.store.troubles import Holdup, Trouble

_EVERY_SECONDS = 10


async def compare(log: Log) -> float:
    return wall_clock.compare((await log.info(streams.DEFINITIONS)).ts)


async def watch(log: Log, service: str) -> None:
    with Holdup() as holdup:
        for second in itertools.count():
            # An outage is not reported here, because the jobs that it holds up report it.
            with contextlib.suppress(Unavailable):
                if second % _EVERY_SECONDS == 0 or wall_clock.is_in_doubt():
                    holdup.set(_trouble(service, ahead) if (ahead := await compare(log)) else None)
            await asyncio.sleep(1)


def _trouble(service: str, ahead: float) -> Trouble:
    side = "ahead of" if ahead > 0 else "behind"
    return Trouble(
        "a clock is wrong",
        f"that of the {service} is {abs(ahead) / 60:.0f} min {side} the broker's",
        "set the clocks with NTP",
    )
