"""Purges old runs. What is still needed is stored again first, so one purge takes all before."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from tidegate.basics import units
from tidegate.model import subjects
from tidegate.model.events import Event, HistoryExpired, RunCounted, TriggerParked
from tidegate.model.ledger import Ledger
from tidegate.model.subjects import Lane
from tidegate.store import lanes, parking, streams
from tidegate.store.errors import CannotRead, Conflict
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log


async def run_once(log: Log, live: LiveCatalog, now: datetime) -> None:
    kept_for = timedelta(seconds=units.seconds(live.current.general.policies.history_retention))
    until = await log.last_before(streams.RUNS, now - kept_for)
    first = await log.next(streams.RUNS, ">", 0)
    if first is None or first.seq > until:
        return
    catalog = await live.catch_up()
    needed: list[tuple[str, Event, int]] = []
    snapshots: list[Ledger] = []
    for lane in map(Lane.of, await log.counts(streams.RUNS, subjects.ALL_LANES)):
        try:
            ledger = await lanes.ledger(log, lane)
        except CannotRead:
            # Its state cannot be stored again, so all of its events stay.
            oldest = await log.next(streams.RUNS, lane.subject, 0)
            until = min(until, oldest.seq - 1) if oldest and catalog.flow_of(lane) else until
            continue
        if ledger.runs:
            # A busy lane's runner writes its snapshots, and the next pass gets further.
            oldest = await log.next(streams.RUNS, lane.subject, ledger.head.base or 0)
            opened = (seqs[0] for seqs in ledger.runs.values())
            until = min(until, min(oldest.seq if oldest else 1, *opened) - 1)
        elif catalog.flow_of(lane):
            snapshots.append(ledger)
    async for entry in parking.parked(log, catalog):
        restated = replace(entry.expect(TriggerParked), restated=True)
        needed.append((entry.subject, restated, entry.seq))
    # Whatever their own retention has left of these is still needed.
    for subject in (
        subjects.PAUSED,
        subjects.ALL_KEPT_JOURNALS,
        subjects.ALL_OUTBOXES,
        subjects.ALL_STATES,
    ):
        if oldest := await log.next(streams.RUNS, subject, 0):
            until = min(until, oldest.seq - 1)
    if await log.next(streams.TRIGGERS, subjects.SETTLED, 0):
        # The last of these says which settlements have been repeated.
        repeated = await log.last(streams.RUNS, subjects.PAUSES_ENDED)
        until = min(until, repeated.seq - 1) if repeated else until
    month = max(await log.counts(streams.RUNS, subjects.usage("*")), default=None)
    if month and (counter := await log.last(streams.RUNS, month)):
        needed.append((month, counter.expect(RunCounted), counter.seq))
    if until < first.seq:
        return
    try:
        for ledger in snapshots:
            head = ledger.head
            if (head.seq if head.base is None else head.base + 1) <= until:
                await lanes.append(log, head.seq, ledger.snapshot())
        for subject, event, seq in needed:
            if seq <= until:
                await log.append(subject, event, after=seq)
    except Conflict:
        # In a cluster the rival append may yet be lost, so the purge waits for the next pass.
        return
    await log.append(subjects.RETENTION, HistoryExpired(until))
    await log.purge(streams.RUNS, until)
