"""Purges journals and the copies of paused triggers when bodies of their age are purged.

What is still needed is stored again first, so that one purge takes all before.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import datetime
from itertools import chain, repeat

from tidegate.basics import ranges
from tidegate.basics.batches import MOST_BYTES, MOST_MESSAGES
from tidegate.model import journal_events, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import StepsJournalled, TriggerParked, TriggerPaused
from tidegate.model.ledger import Ledger
from tidegate.model.subjects import Lane
from tidegate.store import journals, lanes, parking, pauses, streams, waiting
from tidegate.store.errors import CannotRead, Conflict, NotDone
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses


async def run_once(log: Log, live: LiveCatalog, paused: OpenPauses, now: datetime) -> None:
    old = await log.last_before(streams.RUNS, live.current.general.policies.cutoff(now))
    if await _has_any(log, subjects.PAUSED, old):
        await _restate_pauses(log, paused, old)
        await log.purge(streams.RUNS, old, subjects.PAUSED)
    # A lane that cannot be read, or a journal that has just grown, is left to the next pass.
    with contextlib.suppress(CannotRead, Conflict):
        if await _has_any(log, subjects.ALL_KEPT_JOURNALS, old):
            await _restate_journals(log, await live.catch_up(), old)
            await log.purge(streams.RUNS, old, subjects.ALL_KEPT_JOURNALS)
    for subject in await log.counts(streams.RUNS, subjects.ALL_LANE_JOURNALS):
        with contextlib.suppress(CannotRead):
            if await _has_any(log, subject, old):
                opened = await _open_runs(log, await live.catch_up(), subject)
                await log.purge(streams.RUNS, min([old, *opened]), subject)


async def _open_runs(log: Log, catalog: Catalog, subject: str) -> list[int]:
    """Returns where the lane's open runs begin. A takeover reads their journals from there."""
    flow_id, number = subject.split(".")[3:]
    if (flow := catalog.flows_by_id.get(flow_id)) is None:
        return []
    ledger = await lanes.ledger(log, Lane(flow.name, flow.id, int(number)))
    return [seqs[0] for seqs in ledger.runs.values()]


async def _has_any(log: Log, subject: str, old: int) -> bool:
    first = await log.next(streams.RUNS, subject, 0)
    return first is not None and first.seq <= old


async def _restate_pauses(log: Log, paused: OpenPauses, old: int) -> None:
    edition = (await pauses.up_to_date(log, paused)).edition
    records, size = list[TriggerPaused](), 0
    for seq in paused.records_up_to(old):
        if entry := await log.at(streams.RUNS, seq):
            records.append(entry.expect(TriggerPaused))
            size += len(entry.data)
        if len(records) == MOST_MESSAGES or size >= MOST_BYTES:
            await pauses.restate(log, paused, records)
            records, size = [], 0
    await pauses.restate(log, paused, records)
    if paused.edition != edition:
        raise NotDone("the index of pauses is being built anew")


async def _restate_journals(log: Log, catalog: Catalog, old: int) -> None:
    tests, origins = dict[Lane, Callable[[str, int], bool]](), set[tuple[str, int]]()
    ledgers: dict[Lane, Ledger] = {}
    # These have the queue of each old journal, by its flow's id and its trigger's sequence.
    needed, others = dict[tuple[str, int], str](), dict[tuple[str, int], str]()
    async for entry in log.read_all(streams.RUNS, subjects.ALL_KEPT_JOURNALS):
        if entry.seq > old:
            break
        if flow := catalog.flows_by_id.get(subjects.queue_owner(entry.subject)):
            event = entry.expect(StepsJournalled)
            lane = Lane(flow.name, flow.id, subjects.queue_lane(event.queue))
            if lane not in tests:
                ledger = ledgers[lane] = await lanes.ledger(log, lane)
                tests[lane] = ledger.next_test()
                origins.update((flow.id, seq) for seq in ledger.origins)
            for seq in event.journals:
                is_next = tests[lane](event.queue, seq)
                waits = is_next and ranges.cover(catalog.kept(event.queue, flow.id), seq)
                (needed if waits or (flow.id, seq) in origins else others)[flow.id, seq] = (
                    event.queue
                )
    # These are read after the ledgers, since one append parks a trigger and finishes it.
    async for entry in parking.parked(log, catalog):
        copy = entry.expect(TriggerParked)
        origins.update((copy.flow_id, seq) for seq in copy.journals)
    # These are read last, since a replay is stored before its parking ends.
    for flow_id in {flow_id for flow_id, _ in others}:
        origins |= {(flow_id, seq) async for seq in _of_replays(log, catalog, flow_id, ledgers)}
    needed |= {whose: queue for whose, queue in others.items() if whose in origins}
    for (flow_id, seq), queue in needed.items():
        subject = subjects.kept_journal(flow_id, seq)
        if last := await log.last(streams.RUNS, subject):
            parts = journal_events.of(queue, {seq: await journals.load(log, flow_id, seq)})
            guards = chain([last.seq], repeat(None))
            await log.append_together(*zip(repeat(subject), parts, guards))


async def _of_replays(
    log: Log, catalog: Catalog, flow_id: str, ledgers: Mapping[Lane, Ledger]
) -> AsyncIterator[int]:
    """Yields the sequences of the journals from which the flow's replayed batches will go on."""
    flow = catalog.flows_by_id[flow_id]
    if flow.definition.batch is None:
        return
    for lane in catalog.lanes(flow):
        ledger = ledgers.get(lane) or await lanes.ledger(log, lane)
        queue = catalog.queues(flow, lane)[0]
        async for _, trigger in waiting.with_a_past(log, catalog, flow, ledger, queue):
            for seq in trigger.parked_batch.journals if trigger.parked_batch else ():
                yield seq
