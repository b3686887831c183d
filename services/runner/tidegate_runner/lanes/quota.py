"""Counts runs against the plan. The count goes in one batch with RunStarted, so it is exact."""

import asyncio
import math
from datetime import UTC, datetime

from tidegate.basics import times
from tidegate.model import subjects
from tidegate.model.events import RunCounted, RunStarted
from tidegate.project.definitions import Plan
from tidegate.store import run_counts
from tidegate.store.errors import Conflict
from tidegate.store.lanes import Head
from tidegate.store.log import Log
from tidegate_runner.lanes import ownership


class Quota:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._lock = asyncio.Lock()
        # A count only grows, so a month that was used up needs no further read.
        self._seen: dict[str, int] = {}

    async def used_up(self, plan: Plan, zone: str) -> bool:
        month, _ = times.month(datetime.now(UTC), zone)
        if self._seen.get(month, 0) < _limit(plan) < math.inf:
            self._seen = {month: (await run_counts.load(self._log, month)).runs}
        return self._seen.get(month, 0) >= _limit(plan)

    async def start(self, plan: Plan, zone: str, head: Head, started: RunStarted) -> Head:
        """Appends RunStarted with the count. Another runner's count also raises Conflict."""
        month, _ = times.month(started.started_at, zone)
        async with self._lock:
            counter = await run_counts.load(self._log, month)
            if counter.runs >= _limit(plan):
                raise Conflict("the month's runs are used up")
            counted = RunCounted(month, counter.runs + 1, started.run_id)
            also = (subjects.usage(month), counted, counter.seq)
            return await ownership.append(self._log, head, started, also)


def _limit(plan: Plan) -> float:
    return math.inf if plan.monthly_runs is None or plan.metered else plan.monthly_runs
