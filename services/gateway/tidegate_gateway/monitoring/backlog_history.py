"""Samples the backlog for the console's chart. Samples are in memory, so a restart loses them."""

import asyncio
import contextlib
import sqlite3
import time

from tidegate.basics import wall_clock
from tidegate_gateway.projection import backlogs
from tidegate_gateway.projection.reader import Behind, Projection

MINUTES = 60
_SAMPLE_SECONDS = 10
# A sample is slow with thousands of flows, so the pause is at least this many times as long.
_PAUSE_FACTOR = 100


class BacklogHistory:
    def __init__(self, projection: Projection) -> None:
        self._projection = projection
        self._seen: tuple[int, ...] = ()
        self._took = 0.0
        self.now = 0
        # This maps each minute since the epoch to the highest backlog that was seen in it.
        self.peaks: dict[int, int] = {}

    async def sample_forever(self) -> None:
        while True:
            await asyncio.sleep(max(_SAMPLE_SECONDS, _PAUSE_FACTOR * self._took))
            await self._sample()

    async def freshen(self) -> None:
        if _PAUSE_FACTOR * self._took < _SAMPLE_SECONDS / 2:
            await self._sample()

    async def _sample(self) -> None:
        with contextlib.suppress(Behind, sqlite3.DatabaseError):
            if (positions := self._projection.positions()) != self._seen:
                began = time.monotonic()
                found = await asyncio.to_thread(self._projection.read, backlogs.of_all)
                self.now = sum(backlog.waiting for backlog in found.values())
                self._seen, self._took = positions, time.monotonic() - began
        minute = int(wall_clock.seconds()) // 60
        self.peaks = {m: peak for m, peak in self.peaks.items() if m > minute - MINUTES}
        self.peaks[minute] = max(self.peaks.get(minute, 0), self.now)
