"""Sends journal entries to the runner, and holds steps back while old ones are not in the log."""

import asyncio
import threading
import time
from collections import deque

from tidegate.model.events import Journal
from tidegate.steps.journal import Storage
from tidegate_runner.protocol import MAX_UNRECORDED_SECONDS, Counts, Noted
from tidegate_runner.worker import interruption
from tidegate_runner.worker.channel import Channel

_POLL_SECONDS = 0.005


class Unstored:
    """Counts for the whole worker, since the runner stores the entries in the order of arrival."""

    def __init__(self, channel: Channel, counts: Counts) -> None:
        self._channel = channel
        self._counts = counts
        self._lock = threading.Lock()
        self._sent = 0
        # These are the times of the latest messages, oldest first.
        self._times = deque[float]()
        self._polls: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}

    def send(self, noted: Noted) -> None:
        with interruption.shielded, self._lock:
            self._sent += 1
            self._times.append(time.monotonic())
            self._channel.send(noted)

    def is_behind(self) -> bool:
        if not self._times:
            return False
        with interruption.shielded, self._lock:
            times = self._times
            while len(times) > self._sent - self._counts.stored:
                times.popleft()
            return bool(times) and time.monotonic() - times[0] >= MAX_UNRECORDED_SECONDS

    async def caught_up(self) -> None:
        """Thousands of cycles may wait, so they share one task that looks."""
        if self.is_behind():
            loop = asyncio.get_running_loop()
            if loop not in self._polls:
                # It is no cycle's task, or it would be ended with the first one that is cancelled.
                self._polls[loop] = asyncio.Task(self._poll(loop), loop=loop)
            await asyncio.shield(self._polls[loop])

    async def _poll(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self.is_behind():
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            del self._polls[loop]


class StrandStorage(Storage):
    def __init__(self, unstored: Unstored, strand: int) -> None:
        self._unstored = unstored
        self._strand = strand
        self.is_open = True

    def add(self, entries: Journal) -> None:
        # The runner would take a late entry, as from a step's stray thread, for the next cycle's.
        if self.is_open:
            self._unstored.send(Noted(self._strand, entries))

    def is_behind(self) -> bool:
        return self._unstored.is_behind()

    def wait(self) -> None:
        while self.is_behind():
            time.sleep(_POLL_SECONDS)

    async def caught_up(self) -> None:
        await self._unstored.caught_up()
