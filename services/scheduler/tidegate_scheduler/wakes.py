"""Puts each paused trigger back into its queue, when its delivery or its time has come."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import asdict, replace

from tidegate.basics import wall_clock
from tidegate.basics.batches import MOST_BYTES
from tidegate.basics.units import KIB, MIB
from tidegate.model import subjects
from tidegate.model.events import TriggerEvent, TriggerPaused, TriggerWoken
from tidegate.model.outcomes import FLOW_REMOVED
from tidegate.service.life_cycle import Service
from tidegate.store import pauses, signals, streams
from tidegate.store.errors import again_on_conflict
from tidegate.store.objects import Gone, Objects
from tidegate.store.open_pauses import Open, OpenPauses
from tidegate.store.troubles import persist

_AT_ONCE, _READS_AT_ONCE = 250, 25
# This leaves room for an outcome, should the trigger be parked.
_LARGEST_EVENT = MIB - 32 * KIB
# Sleeps are short, because the wall clock can be set and a machine can be suspended.
_LONGEST_SLEEP = 1.0
# Under load this lets events share a read. The first after a lull does not wait.
_GATHER_SECONDS = 0.02
_TIDY_SECONDS = 3600


class Wakes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._log = service.log
        self._open = OpenPauses(service.log, service.settings.folder("pauses"))
        self._changed = asyncio.Event()
        self._followers: dict[str, asyncio.Task[None]] = {}

    async def follow_pauses(self) -> None:
        await self._follow(streams.RUNS, subjects.ALL_PAUSES, self._open.catch_up)

    async def _follow(self, stream: str, subject: str, read: Callable[[], Awaitable[None]]) -> None:
        async def read_and_wait() -> None:
            await read()
            self._changed.set()
            await asyncio.sleep(_GATHER_SECONDS)
            while not await self._log.wait(stream, self._open.position(subject), subject):
                pass

        while True:
            await persist("follow the pauses", read_and_wait)

    def _follow_webhooks(self) -> None:
        """A pause may wait for a webhook that its step no longer names."""
        catalog = self._service.catalog.current
        wanted = {catalog.webhooks[name].id for name in catalog.awaited} | self._open.sources
        for webhook_id in self._followers.keys() - wanted:
            self._followers.pop(webhook_id).cancel()
        for webhook_id in wanted - self._followers.keys():
            read = partial(self._open.catch_up_deliveries, webhook_id)
            follow = self._follow(streams.TRIGGERS, subjects.all_lanes_of(webhook_id), read)
            self._followers[webhook_id] = self._service.spawn(follow)

    async def tidy_forever(self) -> None:
        async def tidy() -> None:
            for webhook_id in list(self._followers):
                end = await self._log.end(streams.TRIGGERS)
                first = await self._log.next(streams.TRIGGERS, subjects.all_lanes_of(webhook_id), 0)
                self._open.forget_deliveries(webhook_id, first.seq if first else end)

        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            await persist("forget expired deliveries", tidy)

    async def wake_forever(self) -> None:
        # A scheduler may have died between settling pauses and saying so in the run stream.
        await persist("wake a paused trigger", partial(pauses.up_to_date, self._log, self._open))
        while True:
            self._changed.clear()
            if (left := await persist("wake a paused trigger", self._wake_if_due)) > 0:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), min(left, _LONGEST_SLEEP))

    async def _wake_if_due(self) -> float:
        """Returns the seconds until the next pause ends by itself."""
        self._follow_webhooks()
        due = self._open.next_due
        if (left := _LONGEST_SLEEP if due is None else due - wall_clock.seconds()) <= 0:
            await self._wake()
        return left

    @again_on_conflict
    async def _wake(self) -> None:
        log, now = self._log, wall_clock.seconds()
        guard = await pauses.up_to_date(log, self._open)
        # A timeout wins only if no delivery had been stored by then.
        read = set[str | None]([None])
        while unread := {p.source for p in self._open.due(now, _AT_ONCE) if not p.delivery} - read:
            for webhook_id in filter(None, unread):
                await self._open.catch_up_deliveries(webhook_id)
            read |= unread
        due = self._open.due(now, _AT_ONCE)
        found = await self._read(due)
        catalog = await self._service.catalog.catch_up()
        woken, orphans = dict[Open, tuple[str, TriggerWoken]](), dict[str, list[int]]()
        for pause, trigger in found:
            if flow := catalog.flows_by_id.get(pause.flow_id):
                woken[pause] = (
                    catalog.queue_for(flow, trigger),
                    replace(trigger, revision=catalog.revision),
                )
            else:
                orphans.setdefault(pause.flow_id, []).append(pause.seq)
        if woken:
            await pauses.settle(log, self._open, guard, woken)
            await signals.wake(log, *{queue for queue, _ in woken.values()})
            await pauses.up_to_date(log, self._open)
        for flow_id, seqs in orphans.items():
            await pauses.discard(log, self._open, flow_id, seqs, FLOW_REMOVED)

    async def _read(self, due: list[Open]) -> list[tuple[Open, TriggerWoken]]:
        found, size = [], 0
        for start in range(0, len(due), _READS_AT_ONCE):
            some = due[start : start + _READS_AT_ONCE]
            for pause, read in zip(
                some, await asyncio.gather(*map(self._woken, some)), strict=True
            ):
                if read and size < MOST_BYTES:
                    found.append((pause, read[0]))
                    size += read[1]
            if size >= MOST_BYTES:
                break
        return found

    async def _woken(self, pause: Open) -> tuple[TriggerWoken, int] | None:
        """Returns the trigger and its size, or None if the log is not as the index had it."""
        entry = await self._log.at(streams.RUNS, pause.record)
        record = entry and entry.decode()
        if not (entry and isinstance(record, TriggerPaused) and record.trigger.past):
            # Retention may just have stored it again, or it has ended and been purged since.
            await self._open.catch_up()
            self._open.forget(pause)
            return None
        trigger, size = TriggerWoken(**asdict(record.trigger)), len(entry.data)
        if pause.delivery:
            stored = await self._log.at(streams.TRIGGERS, pause.delivery)
            if not (stored and isinstance(event := stored.decode(), TriggerEvent)):
                self._open.forget_delivery(pause)
                return None
            try:
                delivery = await Objects(self._log).with_own_body(event.as_received())
            except Gone:
                self._open.forget_delivery(pause)
                return None
            size += len(stored.data)
            if size > _LARGEST_EVENT:
                delivery = replace(delivery, body=b"", headers=[], query="")
            trigger = replace(trigger, past=replace(record.trigger.past, delivery=delivery))
        return replace(trigger, woken_at=wall_clock.now()), size
