"""Purges what has been relayed from the outboxes, and the copies that subscribers read."""

import contextlib
from datetime import datetime

from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import EventsEmitted
from tidegate.store import lanes, outbox, streams
from tidegate.store.errors import CannotRead
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log


async def run_once(log: Log, live: LiveCatalog, now: datetime) -> None:
    before = live.current.general.policies.cutoff(now)
    if await log.next(streams.TRIGGERS, subjects.ALL_TOPICS, 0):
        await log.purge(
            streams.TRIGGERS, await log.last_before(streams.TRIGGERS, before), subjects.ALL_TOPICS
        )
    stored = await log.counts(streams.RUNS, subjects.ALL_OUTBOXES)
    old = await log.last_before(streams.RUNS, before) if stored else 0
    for flow_id in set(map(subjects.queue_owner, stored)):
        with contextlib.suppress(CannotRead):
            if subjects.staged(flow_id) in stored:
                await _purge_staged(log, await live.catch_up(), flow_id, old)
            relayed = (await outbox.position(log, flow_id)).after
            await log.purge(streams.RUNS, min(old, relayed), subjects.outbox(flow_id))


async def _purge_staged(log: Log, catalog: Catalog, flow_id: str, old: int) -> None:
    """A part is needed while its cycle may yet commit, and then until it has been relayed."""
    until, flow = old, catalog.flows_by_id.get(flow_id)
    for lane in catalog.lanes(flow) if flow else ():
        until = min([until, *(seqs[0] for seqs in (await lanes.ledger(log, lane)).runs.values())])
    relayed = (await outbox.position(log, flow_id)).after
    async for entry in log.read_all(streams.RUNS, subjects.outbox(flow_id), relayed):
        emissions = entry.expect(EventsEmitted).emissions
        until = min([until, *(one.staged[0] - 1 for one in emissions if one.staged)])
    await log.purge(streams.RUNS, until, subjects.staged(flow_id))
