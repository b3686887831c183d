"""When each kind of process last started, which shows one that keeps restarting.

Each process notes its own start, so it makes no difference what restarts it.
"""

import time

from tidegate import meters, streams, subjects
from tidegate.log import Log

WINDOW_SECONDS = 120
_KEPT = 200
_ALL = subjects.meter("starts", "*")


async def note(log: Log, process: str) -> None:
    subject = subjects.meter("starts", process)
    await meters.change(log, subject, lambda before: (*before[-_KEPT:], time.time()))


async def recent(log: Log) -> dict[str, int]:
    counts = {}
    for subject in await log.counts(streams.METERS, _ALL):
        _, times = await meters.read(log, subject)
        counts[subject.rpartition(".")[2]] = sum(
            abs(time.time() - start) < WINDOW_SECONDS for start in times
        )
    return counts


async def forget(log: Log) -> None:
    await log.purge(streams.METERS, await log.end(streams.METERS), _ALL)
