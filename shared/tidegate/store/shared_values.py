"""Reads and changes shared values: a few numbers that all processes see, with no history."""

from collections.abc import Callable

from tidegate.store import streams
from tidegate.store.errors import again_on_conflict
from tidegate.store.log import Log, guard

Reading = tuple[float, ...]


async def read(log: Log, subject: str) -> tuple[int, Reading]:
    entry = await log.last(streams.SHARED_VALUES, subject)
    return (entry.seq, tuple(map(float, entry.data.split()))) if entry else (0, ())


@again_on_conflict
async def change(
    log: Log, subject: str, decide: Callable[[Reading], Reading | None]
) -> tuple[Reading, Reading | None]:
    """Returns the old value and the new one, which is None if `decide` changed nothing."""
    seq, before = await read(log, subject)
    if (after := decide(before)) is not None:
        await log.store(subject, " ".join(map(repr, after)).encode(), guard(seq))
    return before, after
