"""Ends the parking of triggers whose flow has been removed."""

import asyncio

from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.outcomes import FLOW_REMOVED
from tidegate.store import parking, streams
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.troubles import persist

_PAUSE = 0.5


async def end_parking(log: Log, live: LiveCatalog) -> None:
    parked = await log.counts(streams.RUNS, subjects.ALL_PARKED)
    # The catalog is read after the subjects, so that a new flow is not taken for a removed one.
    catalog = await live.catch_up()
    for subject in parked:
        if (flow_id := subjects.queue_owner(subject)) not in catalog.flows_by_id:
            trigger_id = subject.rpartition(".")[2]
            await parking.end_parking(log, flow_id, trigger_id, Status.SKIPPED, FLOW_REMOVED)


async def watch(log: Log, live: LiveCatalog) -> None:
    """Acts on a removal at once. The next retention pass may be minutes away."""
    known = live.current
    while True:
        await asyncio.sleep(_PAUSE)
        catalog = live.current
        if catalog is not known and known.flows_by_id.keys() - catalog.flows_by_id.keys():
            await persist("end a removed flow's parking", lambda: end_parking(log, live))
        known = catalog
