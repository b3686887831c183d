"""Reads how many runs a month has used of the plan's limit."""

from typing import NamedTuple

from tidegate.model import subjects
from tidegate.model.events import RunCounted
from tidegate.store import streams
from tidegate.store.log import Log


class Counter(NamedTuple):
    seq: int = 0
    runs: int = 0


async def load(log: Log, month: str) -> Counter:
    entry = await log.last(streams.RUNS, subjects.usage(month))
    return Counter(entry.seq, entry.expect(RunCounted).runs) if entry else Counter()
