"""Replays a finished trigger by storing a copy of it under a new id."""

import asyncio
import contextlib
import io
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec.structs import replace

from tidegate.basics.ids import new_id
from tidegate.basics.statuses import Status
from tidegate.model import keys, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import TriggerEvent, TriggerReceived
from tidegate.project.selectors import Request
from tidegate.store import parking, signals, streams
from tidegate.store.errors import Duplicate, NotDone, Unavailable
from tidegate.store.log import Log, unique
from tidegate.store.objects import Gone, Objects
from tidegate_gateway.projection.selection import Chosen


async def stored_trigger(
    log: Log, seq: int, trigger_id: str, parked_by: list[str]
) -> TriggerReceived:
    entry = await log.at(streams.TRIGGERS, seq)
    if entry and isinstance(event := entry.decode(), TriggerEvent):
        return event.as_received()
    for flow_id in parked_by:
        if parked := await parking.parked_copy(log, flow_id, trigger_id):
            return parked[1].trigger
    raise Gone


def _targets(
    catalog: Catalog, chosen: Chosen, old: TriggerReceived
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields each queue that gets a copy, the flows that it reaches, and the copy's `only_for`."""
    webhook = catalog.webhooks.get(old.webhook or "")
    attached = {flow.id for flow in catalog.attached(webhook)} if webhook else set()
    if webhook and (fed := sorted(attached.intersection(chosen.flows))):
        lane = subjects.webhook_queue(webhook.id, old.key % webhook.definition.lanes)
        yield lane, fed, fed if len(fed) < len(attached) else []
    queue = subjects.manual_queue if old.kind == "manual" else subjects.call_queue
    yield from ((queue(flow), [flow], []) for flow in chosen.flows if flow not in attached)


def key_value(trigger: TriggerReceived, body: bytes, selector: str | None) -> str | None:
    """Reads the value of a stored trigger's key again, as the log has only its hash."""
    request = Request(trigger.headers, trigger.query, io.BytesIO(body), contents=False)
    try:
        value = request.key(selector) if selector else None
    except ValueError:
        return None
    # The hash differs if a secret was masked, or if the webhook's `key` has been changed since.
    return value if value and keys.hashed(value)[0] == trigger.key else None


async def _with_whole_key(catalog: Catalog, old: TriggerReceived, body: bytes) -> TriggerReceived:
    """Completes a key of format 1, since a lane counts on short keys coming before whole ones."""
    if old.key_tail or not old.key:
        return old
    webhook = catalog.webhooks.get(old.webhook or "")
    selector = webhook.definition.key if webhook else None
    value = await asyncio.to_thread(key_value, old, body, selector)
    return replace(old, key_tail=keys.hashed(value)[1] if value else "0")


async def replay(log: Log, catalog: Catalog, chosen: Chosen, occasion: str) -> list[str]:
    """Returns the ids of the new triggers. Raises Gone if the payload has been purged.

    A trigger is replayed once for each `occasion`.
    """
    old, objects = await stored_trigger(log, chosen.seq, chosen.id, chosen.parked_by), Objects(log)
    # The body is copied, so that purging the old trigger does not take the new one's body.
    body = await objects.get(old.object) if old.object else old.body
    old, new_ids = await _with_whole_key(catalog, old, body), []
    for queue, flows, only_for in _targets(catalog, chosen, old):
        fresh = replace(
            old,
            trigger_id=new_id(),
            received_at=datetime.now(UTC),
            revision=catalog.revision,
            replay_of=chosen.id,
            only_for=only_for,
            reply_to=None,
            due_at=None,
            sets_last_runtime=False,
        )
        fresh = await objects.attach(fresh, body)
        # The broker refuses a second copy, be it from another operator or a retry after a crash.
        once = unique(f"{chosen.id}.{flows[0]}.{occasion}")
        try:
            await log.store(queue, log.encode(fresh), once)
        except NotDone:
            with contextlib.suppress(Unavailable):
                await objects.drop(fresh.trigger_id)
            raise
        except Duplicate as repeat:
            await objects.drop(fresh.trigger_id)
            fresh = await stored_trigger(log, repeat.seq, "", [])
        await signals.wake(log, queue)
        for flow_id in filter(fresh.is_for, set(flows) & set(chosen.parked_by)):
            await parking.end_parking(
                log, flow_id, chosen.id, Status.ERROR, f"replayed as {fresh.trigger_id}"
            )
        new_ids.append(fresh.trigger_id)
    return new_ids
