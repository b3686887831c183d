"""Replays a finished trigger by storing a copy of it under a new id."""

import asyncio
import contextlib
import io
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.basics.ids import new_id
from tidegate.basics.statuses import Status
from tidegate.model import keys
from tidegate.model.catalog import Catalog
from tidegate.model.events import Past, TriggerEvent, TriggerPaused, TriggerReceived
from tidegate.project.selectors import Request
from tidegate.store import journals, parking, signals, streams
from tidegate.store.errors import Duplicate, NotDone, Unavailable
from tidegate.store.log import Log, unique
from tidegate.store.objects import ERASED, Gone, Objects
from tidegate_gateway.projection.selection import Chosen
from tidegate_gateway.projection.triggers import Whereabouts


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


async def _past(log: Log, flow_id: str, trigger_id: str, from_start: bool) -> Past | None:
    """Returns what a parked trigger goes on from."""
    if (parked := await parking.parked_copy(log, flow_id, trigger_id)) is None:
        return None
    seq = parked[1].outcome.seq
    past = parked[1].trigger.past or Past(trigger_id, seq)
    if from_start:
        # A `wait_for` still counts from the first trigger, or it would miss what has come since.
        return Past("", past.seq)
    journal = past.journal | await journals.load(log, flow_id, seq)
    delivery = past.delivery and await Objects(log).with_own_body(past.delivery)
    journal = {name: data for name, data in journal.items() if data}
    return Past(past.trigger_id or trigger_id, past.seq, journal, past.pause, delivery)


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


async def replay(
    log: Log, catalog: Catalog, chosen: Chosen, occasion: str, *, from_start: bool
) -> list[str]:
    """Returns the ids of the new triggers. Raises Gone if the payload has been purged.

    A trigger is replayed once for each `occasion`.
    """
    where = Whereabouts(chosen.id, chosen.seqs, chosen.parked_by)
    old, objects = await stored_trigger(log, where), Objects(log)
    # The body is copied, so that purging the old trigger does not take the new one's body.
    body = await objects.get(old.object) if old.object else old.body
    old, new_ids = await _with_whole_key(catalog, old, body), []
    pasts = dict[str, Past | None].fromkeys(chosen.flows)
    for flow_id in chosen.parked_by:
        pasts[flow_id] = await _past(log, flow_id, chosen.id, from_start)
    for queue, flows, only_for in _targets(catalog, pasts, old):
        fresh = replace(
            old,
            trigger_id=new_id(),
            received_at=wall_clock.now(),
            revision=catalog.revision,
            replay_of=chosen.id,
            only_for=only_for,
            reply_to=None,
            due_at=None,
            sets_last_runtime=False,
            past=pasts[flows[0]],
            woken_at=None,
            caused_by=None,
        )
        fresh = await objects.attach(fresh, body)
        # The broker refuses a second copy, be it from another operator or a retry after a crash.
        once = unique(f"{chosen.id}.{flows[0]}.{occasion}")
        try:
            await log.store(queue, log.encode(fresh), once)
        except NotDone:
            with contextlib.suppress(Unavailable):
                await objects.erase(fresh.trigger_id)
            raise
        except Duplicate as repeat:
            await objects.erase(fresh.trigger_id)
            fresh = await trigger_at(log, repeat.seq)
        await signals.wake(log, queue)
        for flow_id in filter(fresh.is_for, set(flows) & set(chosen.parked_by)):
            await parking.end_parking(
                log, flow_id, chosen.id, Status.ERROR, f"replayed as {fresh.trigger_id}"
            )
        new_ids.append(fresh.trigger_id)
    return new_ids
