"""Stores triggers in groups: while one write is in flight, the next one collects."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tidegate.basics.units import MIB
from tidegate.store.errors import Conflict, Duplicate, NotDone, RepeatInBatch, Unavailable
from tidegate.store.log import Log
from tidegate.store.requester import Headers, Message

# Senders such as Slack give up after 3 s, and should hear the 503 first.
ANSWER_SECONDS = 2.5
# A write with less time left is not sent: it would leave its whole group's outcome unknown.
_LEAST_SECONDS = 0.5
_OPENING_SECONDS = 0.25
OVERLOADED = "more triggers arrive than the broker can store"
_TOO_SLOW = "the broker is too slow"
# An atomic batch costs about six syncs, whatever its size, and a single message one.
_SMALLEST_BATCH = 8
# Senders who were answered together send again together. After a group of `_CROWD` or more, two
# kept-back writes open the next batch, which then waits a moment for those senders to return.
_CROWD = 16
_KEPT_BACK = 2
_LINGER_SECONDS = 0.006
# With a copy each, these just fit the broker's 1,000 messages.
_LARGEST_BATCH = 500
_BATCH_BYTES = 4 * MIB
_MAX_WAITING_BYTES = 64 * MIB
# The broker allows 50 open batches in a stream, among all of its writers.
_BATCHES_AT_ONCE = 8


class _Write(NamedTuple):
    message: Message
    deadline: float
    stored: asyncio.Future[int]
    size: int
    # If there is one, it is stored right after the message, or neither is.
    copy: Message | None

    @property
    def messages(self) -> tuple[Message, ...]:
        return (self.message, self.copy) if self.copy else (self.message,)


class GroupCommit:
    def __init__(
        self, log: Log, written: Callable[[set[str]], Awaitable[None]] | None = None
    ) -> None:
        """`written` is called with the subjects of each group after its write has ended."""
        self._log = log
        self._written = written
        self._waiting: deque[_Write] = deque()
        self._bytes = 0
        self._expected = 0
        self._gathered = asyncio.Event()
        self._own_batches = asyncio.Semaphore(_BATCHES_AT_ONCE)
        self._writer: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()

    def has_room(self) -> bool:
        """Beyond two full batches, more waiting writes would only wait longer."""
        return len(self._waiting) < 2 * _LARGEST_BATCH and self._bytes < 2 * _BATCH_BYTES

    def store(
        self, subject: str, data: bytes, headers: Headers | None, copy: Message | None = None
    ) -> asyncio.Future[int]:
        """The future gives the last sequence once all is on disk, or fails as `Log.store` does."""
        if self._bytes > _MAX_WAITING_BYTES:
            raise NotDone(OVERLOADED)
        stored = self._loop.create_future()
        deadline = time.monotonic() + ANSWER_SECONDS
        size = len(data) + len(copy.data) if copy else len(data)
        self._waiting.append(_Write(Message(subject, data, headers), deadline, stored, size, copy))
        self._bytes += size
        if len(self._waiting) == self._expected:
            self._gathered.set()
        if self._writer is None:
            self._writer = self._loop.create_task(self._write_all())
        return stored

    async def _write_all(self) -> None:
        try:
            group: list[_Write] = []
            while self._waiting:
                group = await self._write_group(len(group) if len(group) >= _CROWD else 0)
                if self._written:
                    await self._written({write.message.subject for write in group})
        finally:
            self._writer = None

    def _next_group(self, most: int) -> list[_Write]:
        group: list[_Write] = []
        size = 0
        while self._waiting and len(group) < min(most, _LARGEST_BATCH) and size < _BATCH_BYTES:
            group.append(self._waiting.popleft())
            size += group[-1].size
        self._bytes -= size
        return group

    def _refuse_late(self) -> None:
        soon = time.monotonic() + _LEAST_SECONDS + _OPENING_SECONDS
        while self._waiting and self._waiting[0].deadline < soon:
            self._bytes -= self._waiting[0].size
            _settle([self._waiting.popleft()], NotDone(_TOO_SLOW))

    async def _write_group(self, crowd: int) -> list[_Write]:
        self._refuse_late()
        count, batch = len(self._waiting), None
        # Writes with copies need a batch anyway, so they may as well share one.
        shares = crowd or (count and self._waiting[0].copy)
        if count >= (_KEPT_BACK if shares else _SMALLEST_BATCH):
            batch = await self._open_batch()
        if batch and crowd:
            await self._gather(min(count + crowd, _LARGEST_BATCH))
        count = len(self._waiting)
        group = self._next_group(count - _KEPT_BACK if count >= _CROWD + _KEPT_BACK else count)
        if not (batch and await self._commit(batch, group)):
            if any(write.copy for write in group):
                await (self._write_halves if batch else self._write_together)(group)
            elif len(group) == 1:
                await self._write_one(group[0])
            else:
                await asyncio.gather(*map(self._write_one, group))
        return group

    async def _open_batch(self) -> str | None:
        first = self._waiting[0]
        try:
            return await self._log.open_batch(first.message, _time_left(first) - _LEAST_SECONDS)
        except (NotDone, Conflict):
            self._refuse_late()
            return None

    async def _gather(self, expected: int) -> None:
        if len(self._waiting) < expected and self._bytes < _BATCH_BYTES:
            self._expected = expected
            self._gathered.clear()
            timer = self._loop.call_later(_LINGER_SECONDS, self._gathered.set)
            await self._gathered.wait()
            timer.cancel()

    async def _commit(self, batch: str, group: list[_Write]) -> bool:
        """Returns False if the batch was refused, so that each write gets a try of its own."""
        _, *rest = (message for write in group for message in write.messages)
        try:
            _settle(group, await self._log.commit_batch(batch, rest, _time_left(group[0])))
        except (NotDone, Conflict):
            return False
        except Exception as error:
            _settle(group, error)
        return True

    async def _write_together(self, group: list[_Write]) -> None:
        messages = [message for write in group for message in write.messages]
        try:
            async with self._own_batches:
                _settle(group, await self._log.store_batch(messages, _time_left(group[0])))
        except Exception as error:
            if isinstance(error, RepeatInBatch) and len(group) > 1:
                await self._write_halves(group)
            else:
                _settle(group, error)

    async def _write_halves(self, group: list[_Write]) -> None:
        """The broker does not say which is a repeat, and a batch for each would be slow."""
        halves = (group[: len(group) // 2], group[len(group) // 2 :])
        await asyncio.gather(*map(self._write_together, filter(None, halves)))

    async def _write_one(self, write: _Write) -> None:
        try:
            _settle([write], await self._log.store(*write.message, _time_left(write)))
        except Exception as error:
            _settle([write], error)


def _time_left(write: _Write) -> float:
    left = write.deadline - time.monotonic()
    if left <= 0:
        raise NotDone(_TOO_SLOW)
    return left


def _settle(group: list[_Write], result: int | Exception) -> None:
    """Resolves the futures. A number is the last write's sequence; a batch has no gaps."""
    back = -sum(len(write.messages) for write in group)
    for write in group:
        back += len(write.messages)
        if write.stored.done():
            continue
        if isinstance(result, int):
            write.stored.set_result(result + back)
        else:
            known = isinstance(result, NotDone | Duplicate | Conflict)
            write.stored.set_exception(result if known else Unavailable(str(result)))
