"""Merges the log's streams into one feed for many readers.

Readers share a buffer of the latest events. One that falls behind it reads the log for itself, so
a slow reader costs one batch of memory and holds no one up.
"""

import asyncio
import contextlib
import heapq
import time
from bisect import bisect_right
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from functools import partial
from math import inf
from operator import attrgetter
from typing import NamedTuple

from tidegate.basics import wall_clock
from tidegate.basics.ranges import END
from tidegate.basics.units import KIB, MIB
from tidegate.model import subjects
from tidegate.service.life_cycle import Service
from tidegate.store import streams
from tidegate.store.requester import Message
from tidegate.store.troubles import persist
from tidegate_gateway.feed import feed_items
from tidegate_gateway.feed.feed_items import STREAMS, Item

# granian cannot close a stalled connection, so only this limit bounds the memory in its buffers.
MAX_READERS = 200
_BUFFER_BYTES = 4 * MIB
_BATCH = 200
_FIRST_BATCH = 4
_BATCH_BYTES = 32 * KIB
# A read of the log includes the bodies and can take megabytes, so few may run at once.
_READS_AT_ONCE = 4
_KEEPALIVE_SECONDS = 10
_YOUNG_SECONDS = 0.1


class _Batch(NamedTuple):
    items: list[Item]
    full: bool


def _batch(candidates: Iterable[Item], limit: int) -> _Batch:
    items, size = [], 0
    for item in candidates:
        items.append(item)
        if (size := size + len(item.document)) >= _BATCH_BYTES or len(items) == limit:
            return _Batch(items, full=True)
    return _Batch(items, full=False)


def _in_order(batches: Collection[_Batch]) -> list[Item]:
    """Merges by time, and stops where a full batch ends, as its stream may hold more events."""
    full_ends = {id(batch.items[-1]) for batch in batches if batch.full}
    items = []
    for item in heapq.merge(*(batch.items for batch in batches), key=attrgetter("time")):
        items.append(item)
        if id(item) in full_ends:
            break
    return items


class _Buffer:
    def __init__(self, after: int) -> None:
        self.after = after
        self.items: list[Item] = []
        self._bytes = 0

    def add(self, items: list[Item]) -> None:
        self.items += items
        self._bytes += sum(len(item.document) for item in items)
        if self._bytes > _BUFFER_BYTES and (half := len(self.items) // 2):
            self.keep_from(half)

    def keep_from(self, place: int) -> None:
        if place:
            self._bytes -= sum(len(item.document) for item in self.items[:place])
            self.after, self.items = self.items[place - 1].seq, self.items[place:]


class EventFeed:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._log = service.log
        self._buffers: dict[int, _Buffer] = {}
        self._followers: dict[int, asyncio.Task[None]] = {}
        self._readers = [0] * len(STREAMS)
        self._news: set[asyncio.Event] = set()
        self._young: dict[str, tuple[int, float]] = {}
        self._own_reads = asyncio.Semaphore(_READS_AT_ONCE)
        service.spawn(self._end_readers())
        service.on_signal(
            subjects.stored(streams.RUNS, subjects.ALL_ERASURES), Message, self._forget
        )

    def _forget(self, _erasure: Message) -> None:
        """What has been erased from the log must not be served from memory."""
        for buffer in self._buffers.values():
            buffer.keep_from(len(buffer.items))

    @property
    def is_full(self) -> bool:
        return len(self._news) >= MAX_READERS

    async def ends(self) -> list[int]:
        return [await self._log.end(stream) for stream in STREAMS]

    async def is_purged(self, stream: int, after: int) -> bool:
        """Tells whether retention has taken events that follow this position."""
        name = STREAMS[stream]
        if after >= await self._young_from(name):
            return False
        return after < await self._log.end(name) and await self._log.at(name, after + 1) is None

    async def _young_from(self, name: str) -> int:
        """Past this sequence, what is missing has been erased or repeated, and is no loss."""
        now, (seq, asked) = time.monotonic(), self._young.get(name, (0, -inf))
        if now - asked > _YOUNG_SECONDS:
            before = self._service.catalog.current.general.policies.cutoff(wall_clock.now())
            first = await self._log.next(name, ">", await self._log.last_before(name, before))
            seq = first.seq if first else END
            self._young[name] = (seq, now)
        return seq

    async def read(
        self, position: list[int], wanted: Collection[int]
    ) -> AsyncGenerator[list[Item], None]:
        """Yields batches past `position`, oldest first, and an empty one after a quiet spell."""
        if self.is_full:
            # Other readers took the last places after the route had checked for room.
            return
        news, at = asyncio.Event(), list(position)
        limits = dict.fromkeys(wanted, _FIRST_BATCH)
        with self._reading(wanted, news):
            while not self._service.stopping.is_set():
                news.clear()
                batches = {
                    s: await persist("follow the log", partial(self._after, s, at[s], limits[s]))
                    for s in wanted
                }
                # The log is read by count, so ask for many only while they prove to be small.
                limits = {s: min(2 * len(b.items), _BATCH) or 1 for s, b in batches.items()}
                items = _in_order(batches.values())
                for item in items:
                    at[item.stream] = item.seq
                if items:
                    yield items
                    await asyncio.sleep(0)
                    continue
                try:
                    await asyncio.wait_for(news.wait(), _KEEPALIVE_SECONDS)
                except TimeoutError:
                    yield []

    async def _after(self, stream: int, after: int, limit: int) -> _Batch:
        buffer = self._buffers.get(stream)
        if buffer and after >= buffer.after:
            start = bisect_right(buffer.items, after, key=attrgetter("seq"))
            return _batch(buffer.items[start : start + _BATCH], _BATCH)
        async with self._own_reads:
            entries = await self._log.read(STREAMS[stream], ">", after, limit)
        catalog = self._service.catalog.current
        return _batch((feed_items.of(catalog, stream, entry) for entry in entries), limit)

    @contextlib.contextmanager
    def _reading(self, wanted: Collection[int], news: asyncio.Event) -> Iterator[None]:
        """A stream is followed only while someone reads it."""
        self._news.add(news)
        for stream in wanted:
            self._readers[stream] += 1
            if stream not in self._followers:
                self._followers[stream] = self._service.spawn(self._follow(stream))
        try:
            yield
        finally:
            self._news.discard(news)
            for stream in wanted:
                self._readers[stream] -= 1
                if not self._readers[stream]:
                    self._followers.pop(stream).cancel()
                    self._buffers.pop(stream, None)

    async def _follow(self, stream: int) -> None:
        end = await persist("follow the log", partial(self._log.end, STREAMS[stream]))
        buffer = self._buffers[stream] = _Buffer(end)
        self._tell_readers()
        async for entries, _ in self._log.follow(STREAMS[stream], buffer.after, _BATCH):
            if self._buffers.get(stream) is not buffer:
                return
            catalog = self._service.catalog.current
            buffer.add([feed_items.of(catalog, stream, entry) for entry in entries])
            self._tell_readers()

    async def _end_readers(self) -> None:
        await self._service.stopping.wait()
        self._tell_readers()

    def _tell_readers(self) -> None:
        for news in self._news:
            news.set()
