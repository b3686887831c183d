"""Moves what cycles have emitted from each flow's outbox into the topics, exactly once."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

import structlog

from tidegate.basics import wall_clock
from tidegate.basics.batches import MOST_BYTES, MOST_MESSAGES
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import (
    AppliedWebhook,
    Emission,
    Emitted,
    EventsEmitted,
    EventsStaged,
    OutboxRelayed,
)
from tidegate.project.definitions import Webhook
from tidegate.service.life_cycle import Service
from tidegate.store import outbox, signals, streams, topics
from tidegate.store.errors import CannotRead, Conflict, RepeatInBatch, Unavailable
from tidegate.store.log import Entry, guard
from tidegate.store.outbox import Position
from tidegate.store.requester import Message
from tidegate.store.troubles import persist

_SWEEP_SECONDS = 5.0
# The broker allows 50 open batches in a stream, and the gateways need theirs.
_FLOWS_AT_ONCE = 8
_MOST_EVENTS = MOST_MESSAGES // 2
_IDS_KEPT = 100_000
_RELAYING = "add emitted events to their topics"


class _Ready(NamedTuple):
    """Holds one event's messages, and the place in the outbox just after it."""

    messages: list[Message]
    entry: Entry
    number: int
    is_last: bool
    # This holds the topic's id and the event's, if it has one.
    known_as: tuple[str, str] | None = None


class Relay:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._log = service.log
        self._positions: dict[str, Position] = {}
        # Each flow that is being relayed says here whether more may have come meanwhile.
        self._busy: dict[str, bool] = {}
        # A full store refuses a batch whole, so these flows begin again with one event.
        self._failed: set[str] = set()
        # The broker refuses a repeat only slowly, so the times of recent ids are kept here too.
        self._added: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._room = asyncio.Semaphore(_FLOWS_AT_ONCE)

    def on_stored(self, announcement: Message) -> None:
        self._poke(announcement.subject.rpartition(".")[2])

    async def sweep_forever(self) -> None:
        """Makes up for lost signals, and for a replica that has died halfway."""
        while True:
            counts = partial(self._log.counts, streams.RUNS, subjects.outbox("*"))
            for subject in await persist(_RELAYING, counts):
                self._poke(subjects.queue_owner(subject))
            await asyncio.sleep(_SWEEP_SECONDS)

    def _poke(self, flow_id: str) -> None:
        if flow_id not in self._busy:
            self._service.spawn(self._drain(flow_id))
        self._busy[flow_id] = True

    async def _drain(self, flow_id: str) -> None:
        while self._busy[flow_id]:
            self._busy[flow_id] = False
            await persist(_RELAYING, partial(self._attempt, flow_id))
        del self._busy[flow_id]
        self._failed.discard(flow_id)

    async def _attempt(self, flow_id: str) -> None:
        was_known = flow_id in self._positions
        try:
            await self._relay(flow_id)
        except Conflict:
            # The position was outdated, or else another replica is at work and the sweep checks it.
            self._busy[flow_id] |= was_known
            self._positions.pop(flow_id, None)
        except Unavailable:
            self._positions.pop(flow_id, None)
            self._failed.add(flow_id)
            raise

    async def _relay(self, flow_id: str) -> None:
        at = self._positions.get(flow_id) or await outbox.position(self._log, flow_id)
        self._positions[flow_id], group, size = at, list[_Ready](), 0
        most = 1 if flow_id in self._failed else _MOST_EVENTS
        async for ready in self._ready(flow_id, at):
            group.append(ready)
            size += sum(len(message.data) for message in ready.messages)
            if size >= MOST_BYTES or len(group) >= most:
                await self._store(flow_id, group)
                self._failed.discard(flow_id)
                group, size, most = [], 0, min(2 * most, _MOST_EVENTS)
        if group:
            await self._store(flow_id, group)

    async def _ready(self, flow_id: str, at: Position) -> AsyncIterator[_Ready]:
        log, skip = self._log, at.skip
        async for entry in log.read_all(streams.RUNS, subjects.outbox(flow_id), at.after):
            emitted, number = entry.expect(EventsEmitted), 0
            catalog = await self._service.catalog.at_least(emitted.revision)
            async for emission, event in self._events(entry, emitted):
                if (number := number + 1) <= skip:
                    continue
                topic = catalog.topics.get(event.topic) or _removed(catalog, event, emission)
                known_as, messages = (topic.id, event.id) if event.id else None, []
                if not (known_as and self._is_repeat(known_as, catalog)):
                    messages = await topics.messages(log, catalog, topic, event, emission)
                yield _Ready(
                    messages, entry, number, event is emitted.emissions[-1].events[-1], known_as
                )
            skip = 0

    def _is_repeat(self, known_as: tuple[str, str], catalog: Catalog) -> bool:
        added = self._added.get(known_as)
        return added is not None and wall_clock.seconds() - added < catalog.dedupe_window

    async def _events(
        self, entry: Entry, emitted: EventsEmitted
    ) -> AsyncIterator[tuple[Emission, Emitted]]:
        for emission in emitted.emissions:
            for seq in emission.staged:
                if (part := await self._log.at(streams.RUNS, seq)) is None:
                    advice = "restore a backup; see the docs on a damaged log"
                    raise CannotRead(entry.subject, entry.seq, "a part of it is missing", advice)
                for event in part.expect(EventsStaged).events:
                    yield emission, event
            for event in emission.events:
                yield emission, event

    async def _store(self, flow_id: str, group: list[_Ready]) -> None:
        """The broker does not say which event is a repeat, so a refused group is halved."""
        log, (_, entry, number, is_last, _) = self._log, group[-1]
        relayed = OutboxRelayed(
            entry.seq, number, is_last, zlib.crc32(entry.data), wall_clock.now()
        )
        mark = Message(
            subjects.relayed(flow_id), log.encode(relayed), guard(self._positions[flow_id].guard)
        )
        began = wall_clock.seconds()
        messages = [message for ready in group for message in ready.messages]
        try:
            async with self._room:
                last = await (log.store_batch([mark, *messages]) if messages else log.store(*mark))
        except RepeatInBatch:
            halves = [group[: len(group) // 2], group[len(group) // 2 :]]
            for part in halves if len(group) > 1 else [[group[0]._replace(messages=[])]]:
                await self._store(flow_id, part)
        else:
            self._positions[flow_id] = Position.of(last - len(messages), relayed)
            self._added.update(
                (one.known_as, began) for one in group if one.known_as and one.messages
            )
            while len(self._added) > _IDS_KEPT:
                self._added.popitem(last=False)
            await signals.wake(log, *{message.subject for message in messages[::2]})


def _removed(catalog: Catalog, event: Emitted, emission: Emission) -> AppliedWebhook:
    """The cycle has committed, so the event is stored all the same, with its topic's labels."""
    structlog.get_logger().warning("topic_removed", topic=event.topic, caused_by=emission.caused_by)
    # A log that was damaged may have lost the topic's definition.
    unknown = AppliedWebhook(event.topic, event.topic, "", Webhook(), is_topic=True)
    return catalog.removed_topics.get(event.topic, unknown)
