"""Purges the bodies of triggers that have finished while an earlier one of another key waits.

A purge takes only a queue's oldest events, so one held key would keep all later bodies for ever.
"""

import asyncio
from itertools import chain

from tidegate.basics import ranges
from tidegate.model import keys, subjects
from tidegate.model.catalog import Catalog, Dropper
from tidegate.model.events import PayloadsExpired, TriggerEvent
from tidegate.store import lanes, parking, streams
from tidegate.store.errors import CannotRead
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.objects import Objects
from tidegate_queue import write_offs

_PER_EVENT = 1000
_DELETES_AT_ONCE = 20


async def purge(log: Log, live: LiveCatalog, catalog: Catalog, queue: str, old: int) -> None:
    """Deletes the triggers up to the sequence `old` that every flow has finished."""
    tables, until, readers = [], old, catalog.readers(queue)
    for flow, lane in readers:
        try:
            ledger = await lanes.ledger(log, lane)
        except CannotRead:
            return
        tables.append(ledger.keys.get(queue, {}))
        until = min(until, catalog.read(flow, ledger.head.state, queue))
    if not any(tables):
        return
    # These are read after the ledgers, since one append parks a trigger and finishes it.
    parked = await parking.objects(log, catalog)
    if await live.catch_up() is not catalog:
        return
    found: dict[int, TriggerEvent] = {}
    async for entry in log.read_all(streams.TRIGGERS, queue):
        if entry.seq > until:
            break
        if isinstance(trigger := entry.decode_without_body(), TriggerEvent):
            key = keys.of(trigger)
            if not any(keys.is_unfinished(table, entry.seq, key) for table in tables):
                found[entry.seq] = trigger
        if len(found) == _PER_EVENT:
            await _delete(log, catalog, queue, found, parked)
            found = {}
    if found:
        await _delete(log, catalog, queue, found, parked)


async def _delete(
    log: Log, catalog: Catalog, queue: str, found: dict[int, TriggerEvent], parked: set[str]
) -> None:
    discarded = catalog.discarded(queue)
    unrecorded = (write_offs.of(*one) for one in found.items() if ranges.cover(discarded, one[0]))
    await write_offs.record(log, queue, chain(*unrecorded), Dropper())
    await log.append(subjects.RETENTION, PayloadsExpired({}, seqs := list(found)))
    for name in {name for trigger in found.values() for name in trigger.objects} - parked:
        await Objects(log).drop(name)
    for start in range(0, len(seqs), _DELETES_AT_ONCE):
        some = seqs[start : start + _DELETES_AT_ONCE]
        await asyncio.gather(*(log.delete(streams.TRIGGERS, seq) for seq in some))
