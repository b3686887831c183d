"""Records when each kind of process started, so that the doctor sees one that keeps restarting.

Each process notes its own start, so it makes no difference what restarts it.
"""

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.store import shared_values, streams
from tidegate.store.log import Log

WINDOW_SECONDS = 120
_KEPT = 200
_ALL = subjects.shared_value("starts", "*")


async def note(log: Log, process: str) -> None:
    subject = subjects.shared_value("starts", process)
    await shared_values.change(
        log, subject, lambda before: (*before[-_KEPT:], wall_clock.seconds())
    )


async def recent(log: Log) -> dict[str, int]:
    counts = {}
    for subject in await log.counts(streams.SHARED_VALUES, _ALL):
        _, times = await shared_values.read(log, subject)
        process = subject.rpartition(".")[2]
        counts[process] = sum(abs(wall_clock.seconds() - start) < WINDOW_SECONDS for start in times)
    return counts


async def forget(log: Log) -> None:
    await log.purge(streams.SHARED_VALUES, await log.end(streams.SHARED_VALUES), _ALL)
