"""Replays a finished trigger by storing a copy of it under a new id."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.basics.batches import in_batches
from tidegate.basics.ids import new_id
from tidegate.basics.statuses import Status
from tidegate.model import keys
from tidegate.model.catalog import Catalog
from tidegate.model.events import Past, TriggerEvent, TriggerParked, TriggerPaused, TriggerReceived
from tidegate.project.selectors import Request
from tidegate.store import journals, parking, signals, streams
from tidegate.store.errors import Duplicate, NotDone, RepeatInBatch, Unavailable
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log, unique
from tidegate.store.objects import ERASED, Gone, Objects
from tidegate.store.requester import Headers, Message
from tidegate_gateway.actions.parked_batches import Unit
from tidegate_gateway.projection.selection import Chosen
from tidegate_gateway.projection.triggers import Whereabouts

# This is the broker's limit for one atomic batch.
_MOST_AT_ONCE = 1000


async def trigger_at(log: Log, seq: int) -> TriggerReceived:
    entry = await log.at(streams.TRIGGERS, seq)
    if entry and isinstance(event := entry.decode(), TriggerEvent):
        return event.as_received()
    raise Gone


async def stored_trigger(log: Log, where: Whereabouts) -> TriggerReceived:
    if where.erased:
        raise Gone(ERASED)
    for seq in where.seqs:
        with contextlib.suppress(Gone):
            return await trigger_at(log, seq)
    for flow_id in where.parked_by:
        if parked := await parking.parked_copy(log, flow_id, where.id):
            return parked[1].trigger
    for seq in where.records:
        entry = await log.at(streams.RUNS, seq)
        if entry and isinstance(paused := entry.decode(), TriggerPaused):
            return paused.trigger
    raise Gone


async def _past(log: Log, parked: TriggerParked, from_start: bool, whole: bool) -> Past:
    """Returns what a parked trigger goes on from. `whole` is true if all its batch does so."""
    trigger_id, seq = parked.outcome.id, parked.outcome.seq
    past = parked.trigger.past or Past(trigger_id, seq)
    if from_start:
        # A `wait_for` still counts from the first trigger, or it would miss what has come since.
        return Past("", past.seq)
    # What a batch of several has done belongs to no one member.
    is_shared = parked.outcome.batch and not past.is_its_own
    added = {} if is_shared else await journals.load(log, parked.flow_id, *parked.journals)
    journal = {name: data for name, data in (past.journal | added).items() if data}
    delivery = past.delivery and await Objects(log).with_own_body(past.delivery)
    batch = parked.batch if whole and is_shared else None
    return Past(past.trigger_id or trigger_id, past.seq, journal, past.pause, delivery, batch)


def _targets(
    catalog: Catalog, pasts: dict[str, Past | None], old: TriggerReceived
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields each queue that gets a copy, the flows that it reaches, and the copy's `only_for`."""
    flows = filter(None, map(catalog.flows_by_id.get, sorted(pasts)))
    left = {flow.id: (catalog.queue_for(flow, old), pasts[flow.id]) for flow in flows}
    while left:
        # A webhook's flows share a copy unless their journals differ.
        queue, _ = first = next(iter(left.values()))
        fed = [flow_id for flow_id, target in left.items() if target == first]
        left = {flow_id: target for flow_id, target in left.items() if flow_id not in fed}
        yield queue, fed, fed if len(fed) < len(catalog.readers(queue)) else []


def key_value(trigger: TriggerReceived, body: bytes, selectors: Sequence[str]) -> str | None:
    """Reads the value of a stored trigger's key again, as the log has only its hash."""
    request = Request(trigger.headers, trigger.query, io.BytesIO(body), contents=False)
    try:
        value = request.key(selectors)
    except ValueError:
        return None
    # The hash differs if a secret was masked, or if the webhook's `key` has been changed since.
    return value if value and keys.hashed(value)[0] == trigger.key else None


async def _with_whole_key(catalog: Catalog, old: TriggerReceived, body: bytes) -> TriggerReceived:
    """Completes a key of format 1, since a lane counts on short keys coming before whole ones."""
    if old.key_tail or not old.key:
        return old
    webhook = catalog.webhooks.get(old.webhook or "")
    selectors = webhook.definition.key_selectors if webhook else ()
    value = await asyncio.to_thread(key_value, old, body, selectors)
    return replace(old, key_tail=keys.hashed(value)[1] if value else "0")


class _Copy(NamedTuple):
    """Holds a trigger's replay for some of its flows, until that is stored."""

    of: Chosen
    queue: str
    flows: list[str]
    trigger: TriggerReceived
    # By this the broker refuses a second copy, from another operator or a retry after a crash.
    once: Headers


class Replay:
    """Carries out one request. A trigger is replayed once for each of its `occasion`s."""

    def __init__(
        self, log: Log, live: LiveCatalog, occasion: Callable[[Chosen], str], *, from_start: bool
    ) -> None:
        self._log = log
        self._objects = Objects(log)
        self._live = live
        self._occasion = occasion
        self._from_start = from_start
        # By the id of each old trigger, these have its replays' ids, or why it has none.
        self.new_ids: dict[str, list[str]] = {}
        self.gone: dict[str, str] = {}

    async def of(self, unit: Unit) -> None:
        for flow_id, members in unit.whole:
            copies = [
                copy for one in members for copy in await self._copies(one, [flow_id], whole=True)
            ]
            await self._store(copies)
        done = {(one.id, flow_id) for flow_id, members in unit.whole for one in members}
        for one in unit.members:
            if flows := [flow_id for flow_id in one.flows if (one.id, flow_id) not in done]:
                for copy in await self._copies(one, flows, whole=False):
                    await self._store([copy])

    async def _copies(self, one: Chosen, flows: list[str], *, whole: bool) -> list[_Copy]:
        log, catalog, copies = self._log, self._live.current, []
        pasts = dict[str, Past | None].fromkeys(flows)
        try:
            old = await stored_trigger(log, Whereabouts(one.id, one.seqs, one.parked_by))
            # The body is copied, so that purging the old trigger does not take the new one's body.
            body = await self._objects.get(old.object) if old.object else old.body
            for flow_id in pasts.keys() & one.parked_by:
                if parked := await parking.parked_copy(log, flow_id, one.id):
                    pasts[flow_id] = await _past(log, parked[1], self._from_start, whole)
        except Gone as error:
            self.gone[one.id] = str(error)
            return []
        old = await _with_whole_key(catalog, old, body)
        for queue, fed, only_for in _targets(catalog, pasts, old):
            fresh = replace(
                old,
                trigger_id=new_id(),
                revision=catalog.revision,
                replay_of=one.id,
                only_for=only_for,
                reply_to=None,
                due_at=None,
                sets_last_runtime=False,
                past=pasts[fed[0]],
                woken_at=None,
                caused_by=None,
            )
            once = unique(f"{one.id}.{fed[0]}.{self._occasion(one)}")
            copies.append(_Copy(one, queue, fed, await self._objects.attach(fresh, body), once))
        return copies

    async def _store(self, copies: list[_Copy]) -> None:
        """A batch's members are stored together, so that no delivery comes between them."""
        stored: list[TriggerReceived] = []
        try:
            for some in in_batches(copies, lambda _: 0, _MOST_AT_ONCE):
                # Each is noted at once, so that a later refusal does not erase its body.
                async for part in self._append(some):
                    stored += part
        except NotDone:
            with contextlib.suppress(Unavailable):
                for copy in copies[len(stored) :]:
                    await self._objects.erase(copy.trigger.trigger_id)
            raise
        if copies:
            await signals.wake(self._log, *{copy.queue for copy in copies})
        for (one, _, flows, *_), fresh in zip(copies, stored, strict=True):
            for flow_id in filter(fresh.is_for, set(flows) & set(one.parked_by)):
                reason = f"replayed as {fresh.trigger_id}"
                await parking.end_parking(self._log, flow_id, one.id, Status.ERROR, reason)
            self.new_ids.setdefault(one.id, []).append(fresh.trigger_id)

    async def _append(self, copies: list[_Copy]) -> AsyncIterator[list[TriggerReceived]]:
        log, now = self._log, wall_clock.now()
        fresh = [replace(copy.trigger, received_at=now) for copy in copies]
        messages = [
            Message(copy.queue, log.encode(trigger), copy.once)
            for copy, trigger in zip(copies, fresh, strict=True)
        ]
        try:
            await (log.store_batch(messages) if len(messages) > 1 else log.store(*messages[0]))
        except RepeatInBatch:
            for copy in copies:
                async for part in self._append([copy]):
                    yield part
        except Duplicate as repeat:
            await self._objects.erase(fresh[0].trigger_id)
            yield [await trigger_at(log, repeat.seq)]
        else:
            yield fresh
