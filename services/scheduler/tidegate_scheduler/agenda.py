"""Keeps the time at which each key is due, and sleeps until the earliest."""

import asyncio
import heapq

from tidegate.basics import wall_clock

# Sleeps are short, because the wall clock can be set and a machine can be suspended.
_LONGEST_SLEEP = 1.0


class Agenda:
    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        self._changed = asyncio.Event()

    def put(self, key: str, timestamp: float) -> None:
        self._times[key] = timestamp
        heapq.heappush(self._heap, (timestamp, key))
        if self._heap[0][1] == key:
            self._changed.set()

    def has(self, key: str) -> bool:
        return key in self._times

    def drop(self, key: str) -> None:
        self._times.pop(key, None)

    def take_due(self, now: float) -> str | None:
        while self._heap and self._heap[0][0] <= now:
            timestamp, key = heapq.heappop(self._heap)
            if self._times.get(key) == timestamp:
                del self._times[key]
                return key
        return None

    async def next_due(self) -> str:
        """Waits for the next due key. It is never early, since it reads the clock on waking."""
        while (key := self.take_due(wall_clock.seconds())) is None:
            self._changed.clear()
            left = self._heap[0][0] - wall_clock.seconds() if self._heap else _LONGEST_SLEEP
            pause = min(max(left, 0.001), _LONGEST_SLEEP)
            timer = asyncio.get_running_loop().call_later(pause, self._changed.set)
            await self._changed.wait()
            timer.cancel()
        return key
