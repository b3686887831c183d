"""Finds the triggers that have done some of a flow's steps, and that a change to those affects."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from tidegate.basics import ranges
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.changes import PartlyDone, WaitedIn
from tidegate.model.events import AppliedFlow, Discard, Journal, Past, TriggerParked
from tidegate.model.ledger import Ledger
from tidegate.model.step_changes import StepChanges
from tidegate.store import journals, lanes, streams
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses
from tidegate.store.waiting import with_a_past


class _Progress(NamedTuple):
    journal: Journal
    # It goes on after this pause.
    pause: str | None = None
    # This drops it, if it waits in a queue.
    discard: Discard | None = None


async def look(
    log: Log, catalog: Catalog, paused: OpenPauses, flow: AppliedFlow, changes: StepChanges
) -> PartlyDone:
    """`paused` must be up to date."""
    found = PartlyDone(flow.name, set(), set(), [])
    for kept in changes.kept_pauses:
        risks = changes.at_risk(changes.up_to(kept), kept)
        if risks and paused.within(WaitedIn(flow.name, flow.id, kept)):
            found.steps.update(risks)
    ledgers = [await lanes.ledger(log, lane) for lane in catalog.lanes(flow)]
    if any(ledger.runs for ledger in ledgers):
        # A cycle in progress has the old steps, and may yet begin such a pause.
        found.pauses.update(changes.removed_pauses)
    async for journal, pause, discard in _progress(log, catalog, flow, ledgers):
        if pause in changes.removed_pauses:
            found.pauses.add(pause)
            found.woken.extend(filter(None, [discard]))
        else:
            found.steps.update(changes.at_risk([n for n, data in journal.items() if data], pause))
    return found


async def _progress(
    log: Log, catalog: Catalog, flow: AppliedFlow, ledgers: list[Ledger]
) -> AsyncIterator[_Progress]:
    """A trigger's journal may come in several parts."""
    parked = await log.counts(streams.RUNS, f"{subjects.parked(flow.id)}.*")
    for ledger in ledgers:
        async for journal in _of_attempts(log, catalog, ledger):
            yield _Progress(journal)
        # Reading a backlog takes long, and only a pause or a replay brings a journal into it.
        for queue in catalog.queues(flow, ledger.lane) if parked or flow.definition.pauses else ():
            async for seq, trigger in with_a_past(log, catalog, flow, ledger, queue):
                past = trigger.past or Past("", 0)
                is_first = past.batch and past.batch.first == trigger.replay_of
                seqs = past.batch.journals if past.batch and is_first else []
                journal = past.journal | await journals.load(log, flow.id, *seqs)
                yield _Progress(
                    journal, past.pause, Discard(queue, seq - 1, seq, flow.name, flow.id)
                )
    read = set[int]()
    for subject in parked:
        entry = await log.last(streams.RUNS, subject)
        if entry and isinstance(copy := entry.decode_without_body(), TriggerParked):
            # The members of a batch share their journal, which is read once.
            past, seqs = (
                copy.trigger.past or Past("", 0),
                [s for s in copy.journals if s not in read],
            )
            read.update(seqs)
            yield _Progress(past.journal | await journals.load(log, flow.id, *seqs), past.pause)


async def _of_attempts(log: Log, catalog: Catalog, ledger: Ledger) -> AsyncIterator[Journal]:
    """Yields the journals of the lane's failed triggers, and of its cycles in progress."""
    flow_id = ledger.lane.flow_id
    for queue, table in ledger.keys.items():
        for failure in filter(None, (entry.failure for entry in table.values())):
            if failure.last or ranges.cover(catalog.kept(queue, flow_id), failure.seq):
                yield await journals.load(log, flow_id, *failure.journals)
    if ledger.runs:
        began = min(seqs[0] for seqs in ledger.runs.values())
        noted = await journals.in_progress(log, ledger.lane, began, ledger.next_test())
        for journal in noted.values():
            yield journal
