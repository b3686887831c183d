"""A small value that replicas share, changed by guarded appends outside the history."""

from collections.abc import Callable

from tidegate import streams
from tidegate.answers import Conflict
from tidegate.log import Log, guard

Reading = tuple[float, ...]


async def read(log: Log, subject: str) -> tuple[int, Reading]:
    entry = await log.last(streams.METERS, subject)
    return (entry.seq, tuple(map(float, entry.data.split()))) if entry else (0, ())


async def change(
    log: Log, subject: str, decide: Callable[[Reading], Reading | None]
) -> tuple[Reading, Reading | None]:
    """The reading before, and the one after unless `decide` left it as it was."""
    while True:
        seq, before = await read(log, subject)
        if (after := decide(before)) is None:
            return before, None
        try:
            await log.store(subject, " ".join(map(repr, after)).encode(), guard(seq))
        except Conflict:
            continue
        return before, after
