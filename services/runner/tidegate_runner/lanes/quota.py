"""Counts runs against the plan. The count goes in one batch with RunStarted, so it is exact."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from tidegate.basics import times, wall_clock
from tidegate.model import subjects
from tidegate.model.events import Event, RunCounted, RunStarted
from tidegate.project.definitions import Plan
from tidegate.store import run_counts
from tidegate.store.log import Log


class Quota:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._lock = asyncio.Lock()
        # A count only grows, so a month that was used up needs no further read.
        self._seen: dict[str, int] = {}

    async def used_up(self, plan: Plan, zone: str) -> bool:
        month, _ = times.month(wall_clock.now(), zone)
        if self._seen.get(month, 0) < _limit(plan) < math.inf:
            self._seen = {month: (await run_counts.load(self._log, month)).runs}
        return self._seen.get(month, 0) >= _limit(plan)

    async def count(
        self,
        plan: Plan,
        zone: str,
        started: RunStarted,
        store: Callable[[tuple[str, Event, int]], Awaitable[int]],
    ) -> int | None:
        """Has `store` append the count with RunStarted. Returns None if the runs are used up."""
        month, _ = times.month(started.started_at, zone)
        async with self._lock:
            counter = await run_counts.load(self._log, month)
            if counter.runs >= _limit(plan):
                return None
            counted = RunCounted(month, counter.runs + 1, started.run_id)
            return await store((subjects.usage(month), counted, counter.seq))


def _limit(plan: Plan) -> float:
    return math.inf if plan.monthly_runs is None or plan.metered else plan.monthly_runs
