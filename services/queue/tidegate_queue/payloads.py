"""Purges the bodies of finished triggers.

Each pass works out afresh what may go, and records that before it purges. So a second replica, or
a pass that was killed halfway, only repeats itself.
"""

from datetime import datetime

from tidegate.basics import ranges
from tidegate.model import events, outcomes, subjects
from tidegate.model.catalog import Catalog, Dropper
from tidegate.model.cloudevents import Unreadable
from tidegate.store import lanes, parking, pauses, streams, waiting
from tidegate.store.errors import CannotRead
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Entry, Log
from tidegate.store.objects import Objects
from tidegate_queue import overtakers, removed_flows, write_offs
from tidegate_queue.write_offs import WriteOff

_PER_EVENT = 1000


async def run_once(log: Log, live: LiveCatalog, now: datetime) -> None:
    await removed_flows.end_parking(log, live)
    before = live.current.general.policies.cutoff(now)
    old = await log.last_before(streams.TRIGGERS, before)
    catalog = await live.catch_up()
    limits, prefix, stuck = await _purge_limits(log, catalog, old)
    # These are read after the places, since one append parks a trigger and moves past it.
    parked = await parking.objects(log, catalog)
    if await live.catch_up() is not catalog:
        return
    old_objects = False
    for bucket in map(streams.bucket_stream, streams.BODY_BUCKETS):
        first_object = max((await log.info(bucket)).state.first_seq, 1)
        old_objects |= await log.last_before(bucket, before) >= first_object
    objects: list[str] = []
    for subject, limit in limits.items():
        objects += await _write_off(log, catalog, subject, limit, old_objects)
    queues = [item for item in limits.items() if subjects.queue_kind(item[0]) != "delayed"]
    for start in range(0, len(queues), _PER_EVENT):
        expired = events.PayloadsExpired(dict(queues[start : start + _PER_EVENT]))
        await log.append(subjects.RETENTION, expired)
    for name in set(objects) - parked:
        await Objects(log).drop(name)
    # A purge of the whole prefix frees disk at once. One by subject is slower, and frees it later.
    if limits:
        await log.purge(streams.TRIGGERS, prefix)
    for subject, limit in limits.items():
        if limit > prefix:
            await log.purge(streams.TRIGGERS, limit, subject)
    for queue in stuck:
        await overtakers.purge(log, live, catalog, queue, old)
    await _purge_unparked(log)


async def _purge_limits(
    log: Log, catalog: Catalog, old: int
) -> tuple[events.Places, int, list[str]]:
    """Returns the sequence up to which each subject may be purged, and one that holds for all.

    The list names the webhooks' queues in which an old trigger still waits.
    """
    limits, prefix, stuck = {}, old, []
    anything_old = (first := await log.next(streams.TRIGGERS, ">", 0)) and first.seq <= old
    for subject in await log.counts(streams.TRIGGERS, subjects.ALL_QUEUES) if anything_old else ():
        oldest = await log.next(streams.TRIGGERS, subject, 0)
        if oldest and oldest.seq <= old:
            limit = min([old, *(entry.seq - 1 for entry in await _needed(log, catalog, subject))])
            prefix = min(prefix, limit)
            if limit >= oldest.seq:
                limits[subject] = limit
            if limit < old and subjects.queue_kind(subject) == "webhook":
                stuck.append(subject)
    return limits, prefix, stuck


async def _needed(log: Log, catalog: Catalog, subject: str) -> list[Entry]:
    """Returns, for each reader of a subject, the first event that it still needs."""
    kind, needed = subjects.queue_kind(subject), []
    if kind == "delayed":
        last = await log.last(streams.TRIGGERS, subject)
        if last and isinstance(last.decode(), events.TriggerEvent | Unreadable):
            return [last] if waiting.still_wanted(catalog, last) else []
        return []
    if kind == "relayed":
        # Without the last of these, whatever is left in the outbox would be relayed again.
        left = await log.last(streams.RUNS, subjects.outbox(subjects.queue_owner(subject)))
        return list(filter(None, [left and await log.last(streams.TRIGGERS, subject)]))
    if subject == subjects.SETTLED:
        unrepeated = await log.next(streams.TRIGGERS, subject, await pauses.last_repeated(log))
        return [unrepeated] if unrepeated else []
    readers = catalog.readers(subject)
    for flow, lane in readers:
        try:
            state = (await lanes.head(log, lane)).state
        except CannotRead:
            # With its place unknown, the flow may need all of them.
            state = events.LaneState()
        needed.append(await waiting.first_waiting(log, catalog, flow, state, [subject]))
    if readers and kind == "ticks":
        # The last tick stays, since it guards the next append and names the last instant.
        needed.append(await log.last(streams.TRIGGERS, subject))
    webhook = catalog.webhooks_by_id.get(subjects.queue_owner(subject))
    if webhook and not readers:
        needed.append(await waiting.first_within(log, subject, catalog.unclaimed(webhook, subject)))
    return list(filter(None, needed))


async def _write_off(
    log: Log, catalog: Catalog, subject: str, limit: int, old_objects: bool
) -> list[str]:
    """Records the triggers that never had an outcome, and returns the objects to drop with them."""
    kind = subjects.queue_kind(subject)
    queue = subject.rpartition(".")[0] if kind == "delayed" else subject
    discarded = catalog.discarded(queue)
    if not (old_objects or discarded or kind == "ticks"):
        return []
    objects = []
    unrecorded: list[WriteOff] = []
    async for entry in log.read_all(streams.TRIGGERS, subject):
        if entry.seq > limit:
            break
        # A delayed trigger that became due has moved to another queue, and its object with it.
        moved = kind == "delayed" and await log.next(streams.TRIGGERS, subject, entry.seq)
        event = entry.decode()
        if isinstance(event, events.TickSkipped):
            outcome = outcomes.of_skipped_tick(entry.seq, event)
            unrecorded.append(WriteOff("schedule", None, outcome))
        elif isinstance(event, events.TriggerEvent) and not moved:
            objects += event.objects
            if ranges.cover(discarded, entry.seq):
                unrecorded += write_offs.of(entry.seq, event)
    await write_offs.record(log, queue, unrecorded, Dropper())
    return objects


async def _purge_unparked(log: Log) -> None:
    """Purges the copy of a trigger that is no longer parked, once the trigger itself is purged."""
    for subject, count in (await log.counts(streams.RUNS, subjects.ALL_PARKED)).items():
        # One event alone is a trigger that is still parked, or one whose copy has gone.
        if count == 1:
            continue
        first = await log.next(streams.RUNS, subject, 0)
        copy = first and first.decode()
        if not isinstance(copy, events.TriggerParked):
            continue
        if await log.at(streams.TRIGGERS, copy.outcome.seq):
            continue
        last = await log.last(streams.RUNS, subject)
        if last is None or isinstance(last.decode(), events.TriggerParked):
            continue
        for name in copy.trigger.objects:
            await Objects(log).drop(name)
        await log.purge(streams.RUNS, last.seq - 1, subject)
