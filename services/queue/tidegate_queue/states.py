"""Keeps the log of each flow's states short, and out of the history that is about to be purged."""

import contextlib
from datetime import datetime, timedelta

from tidegate.basics import units
from tidegate.model import subjects
from tidegate.model.events import StatesRestated
from tidegate.store import streams
from tidegate.store.errors import CannotRead, Conflict
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.states import States

# A flow with fewer events than this is not worth reading.
_FEW_EVENTS = 200


async def run_once(log: Log, live: LiveCatalog, states: States, now: datetime) -> None:
    counts = await log.counts(streams.RUNS, subjects.ALL_STATES)
    kept_for = timedelta(seconds=units.seconds(live.current.general.policies.history_retention))
    old = await log.last_before(streams.RUNS, now - kept_for) if counts else 0
    # The catalog is read after the subjects, so that a new flow is not taken for a removed one.
    catalog = await live.catch_up()
    for flow_id in set(map(subjects.queue_owner, counts)):
        if flow_id not in catalog.flows_by_id:
            await log.purge(streams.RUNS, await log.end(streams.RUNS), subjects.states(flow_id))
            states.forget(flow_id)
            continue
        first = await log.next(streams.RUNS, subjects.states(flow_id), 0)
        is_old = first is not None and first.seq <= old
        # A conflict means that another replica is at it.
        with contextlib.suppress(Conflict, CannotRead):
            if is_old or counts.get(subjects.states(flow_id, "saved"), 0) > _FEW_EVENTS:
                await _restate(log, states, flow_id, always=is_old)


async def _restate(log: Log, states: States, flow_id: str, *, always: bool) -> None:
    """Each part is guarded by the one before, so an outdated one cannot follow a newer purge."""
    subject = subjects.states(flow_id, "restated")
    last = await log.last(streams.RUNS, subject)
    guard = last.seq if last else 0
    as_of = await states.catch_up(flow_id, into_file=True)
    after = ""
    if not (always or states.is_wasteful(flow_id)):
        return
    while part := states.part(flow_id, after):
        guard = await log.append(subject, StatesRestated(as_of, part), after=guard)
        after = max(part)
    await log.append(subject, StatesRestated(as_of, {}, is_last=True), after=guard)
    await log.purge(streams.RUNS, as_of, subjects.states(flow_id))
