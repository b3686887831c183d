"""Takes discards out of the catalog once no flow can come upon their triggers any more.

The catalog is what says that those triggers are SKIPPED, so the history is told first.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from tidegate.basics import ranges, wall_clock
from tidegate.basics.ranges import END, Range
from tidegate.model import subjects
from tidegate.model.catalog import Catalog, Dropper
from tidegate.model.events import Discard, DiscardsForgotten, TriggerEvent, TriggersWrittenOff
from tidegate.store import lanes, streams
from tidegate.store.errors import CannotRead
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_queue import write_offs
from tidegate_queue.write_offs import WriteOff

# A discard is left alone for this long, so that every process learns of it first.
_SETTLING_SECONDS = 10
# The pause is this many times the length of a pass, which is slow with very many queues.
_PAUSE_FACTOR = 50
_PER_PASS = 1000


class _OldDiscard(NamedTuple):
    queue: str
    who: Dropper
    behind: list[Range]
    stored: list[WriteOff]

    @property
    def reach(self) -> Discard:
        until = self.behind[-1][1]
        return Discard(self.queue, 0, None if until == END else until, *self.who)


async def forget_forever(log: Log, live: LiveCatalog) -> None:
    took = 0.0
    while True:
        settling = live.current
        await asyncio.sleep(max(_SETTLING_SECONDS, _PAUSE_FACTOR * took))
        began = time.monotonic()
        await persist("forget old discards", partial(run_once, log, live, settling))
        took = min(time.monotonic() - began, _SETTLING_SECONDS)


async def run_once(log: Log, live: LiveCatalog, settled: Catalog) -> None:
    """Forgets only the discards that an earlier catalog, `settled`, already had."""
    catalog, old = live.current, list[_OldDiscard]()
    for queue, by_flow in catalog.dropped.items():
        for who, dropped in by_flow.items():
            if len(old) < _PER_PASS and dropped == settled.dropped.get(queue, {}).get(who):
                reach = await _out_of_reach(log, catalog, queue, who)
                if behind := [part for part in dropped if part[1] <= reach]:
                    stored = [one async for one in _stored(log, queue, who, behind)]
                    old.append(_OldDiscard(queue, who, behind, stored))
    if not old:
        return
    # This is read after the queues, so that a purge in between hides no trigger.
    purged = await _purged(log)
    for queue, who, behind, stored in old:
        gone = (one for one in purged[queue] if ranges.cover(behind, one.outcome.seq))
        found = {one.outcome.seq: one for one in (*stored, *(gone if who.flow_id else ()))}
        await write_offs.record(log, queue, found.values(), who)

    async def forget(newest: Catalog) -> DiscardsForgotten | None:
        # In a newer catalog a flow may have joined or more be discarded, so the next pass decides.
        return DiscardsForgotten([one.reach for one in old]) if newest is catalog else None

    await live.change(forget)


def _stored_as(queue: str) -> str:
    return f"{queue}.*" if subjects.queue_kind(queue) == "delayed" else queue


async def _out_of_reach(log: Log, catalog: Catalog, queue: str, who: Dropper) -> int:
    """Returns the sequence up to which `who`, one flow or all, will never read the queue again."""
    owner = subjects.queue_owner(queue)
    webhook = catalog.webhooks_by_id.get(owner)
    if not (webhook or owner in catalog.flows_by_id):
        return END
    if who.flow_id and who.flow_id not in catalog.flows_by_id:
        return END
    places = []
    for flow, lane in catalog.readers(queue):
        if who.flow_id in (None, flow.id):
            try:
                places.append(catalog.place(flow, (await lanes.head(log, lane)).state, queue))
            except CannotRead:
                return 0
    unclaimed = webhook.places.get(queue, 0) if webhook and not who.flow_id else 0
    oldest = await log.next(streams.TRIGGERS, _stored_as(queue), 0)
    purged = oldest.seq - 1 if oldest else await log.end(streams.TRIGGERS)
    if purged > min(places, default=unclaimed):
        # What has been erased is gone too, but a flow's count still goes by its discard.
        cutoff = catalog.general.policies.cutoff(wall_clock.now())
        purged = min(purged, await log.last_before(streams.TRIGGERS, cutoff))
    return max(min(places, default=unclaimed), purged)


async def _stored(
    log: Log, queue: str, who: Dropper, dropped: list[Range]
) -> AsyncIterator[WriteOff]:
    async for entry in log.read_all(streams.TRIGGERS, _stored_as(queue), dropped[0][0]):
        if entry.seq > dropped[-1][1]:
            return
        event = entry.decode_without_body()
        if not (isinstance(event, TriggerEvent) and ranges.cover(dropped, entry.seq)):
            continue
        # A delayed trigger that was released has moved on to another queue.
        if entry.subject != queue and await log.next(streams.TRIGGERS, entry.subject, entry.seq):
            continue
        if not who.flow_id or event.is_for(who.flow_id):
            for one in write_offs.of(entry.seq, event):
                yield one


async def _purged(log: Log) -> dict[str, list[WriteOff]]:
    """Returns by queue the discarded triggers that retention wrote off without naming a flow."""
    purged: dict[str, list[WriteOff]] = defaultdict(list)
    async for entry in log.read_all(streams.RUNS, subjects.RETENTION):
        if isinstance(event := entry.decode(), TriggersWrittenOff) and not event.flow:
            dropped = (outcome for outcome in event.triggers if not outcome.reason)
            purged[event.queue] += (WriteOff(event.kind, event.webhook, o) for o in dropped)
    return purged
