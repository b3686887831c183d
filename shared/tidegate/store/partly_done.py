"""Finds the triggers that have done some of a flow's steps, and that a change to those affects."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from tidegate.basics import ranges
from tidegate.model import subjects
from tidegate.model.affected import PartlyDone, WaitedIn
from tidegate.model.catalog import Catalog
from tidegate.model.events import (
    AppliedFlow,
    Discard,
    Journal,
    Past,
    StepsJournalled,
    TriggerParked,
)
from tidegate.model.ledger import Ledger
from tidegate.model.step_changes import StepChanges
from tidegate.store import journals, lanes, streams
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses
from tidegate.store.waiting import with_a_past


class _Progress(NamedTuple):
    # Its journal has these steps, and those that its flow keeps under the sequences `kept`.
    done: frozenset[str]
    kept: Sequence[int] = ()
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
    going_on = []
    async for one in _progress(log, catalog, flow, ledgers):
        if one.pause in changes.removed_pauses:
            found.pauses.add(one.pause)
            found.woken.extend(filter(None, [one.discard]))
        else:
            going_on.append(one)
    steps = await _kept(log, flow.id, {seq for one in going_on for seq in one.kept})
    # However many triggers there are, they have got to only a few places.
    places = {(one.done.union(*(steps[seq] for seq in one.kept)), one.pause) for one in going_on}
    for done, pause in places:
        found.steps.update(changes.at_risk(done, pause))
    return found


def _done(journal: Journal) -> frozenset[str]:
    return frozenset(name for name, data in journal.items() if data)


async def _kept(log: Log, flow_id: str, seqs: set[int]) -> dict[int, frozenset[str]]:
    """Returns the steps in these journals. One pass is far quicker than a read for each."""
    steps = dict.fromkeys(seqs, frozenset[str]())
    if seqs:
        async for entry in log.read_all(streams.RUNS, subjects.kept_journal(flow_id, "*")):
            if isinstance(event := entry.decode(), StepsJournalled):
                for seq in event.journals.keys() & seqs:
                    steps[seq] |= _done(event.journals[seq])
    return steps


async def _progress(
    log: Log, catalog: Catalog, flow: AppliedFlow, ledgers: list[Ledger]
) -> AsyncIterator[_Progress]:
    parked: dict[str, _Progress | None] = {}
    async for entry in log.read_all(streams.RUNS, f"{subjects.parked(flow.id)}.*"):
        parked[entry.subject] = None
        if isinstance(copy := entry.decode_without_body(), TriggerParked):
            past = copy.trigger.past or Past("", 0)
            parked[entry.subject] = _Progress(_done(past.journal), copy.journals, past.pause)
    for one in filter(None, parked.values()):
        yield one
    for ledger in ledgers:
        async for one in _of_attempts(log, catalog, ledger):
            yield one
        # Reading a backlog takes long, and only a pause or a replay brings a journal into it.
        for queue in catalog.queues(flow, ledger.lane) if parked or flow.definition.pauses else ():
            async for seq, trigger in with_a_past(log, catalog, flow, ledger, queue):
                past = trigger.past or Past("", 0)
                kept = past.batch.journals if past.batch else ()
                discard = Discard(queue, seq - 1, seq, flow.name, flow.id)
                yield _Progress(_done(past.journal), kept, past.pause, discard)


async def _of_attempts(log: Log, catalog: Catalog, ledger: Ledger) -> AsyncIterator[_Progress]:
    """Yields the lane's failed triggers, and its cycles in progress."""
    flow_id = ledger.lane.flow_id
    for queue, table in ledger.keys.items():
        for failure in filter(None, (entry.failure for entry in table.values())):
            if failure.last or ranges.cover(catalog.kept(queue, flow_id), failure.seq):
                yield _Progress(frozenset(), failure.journals)
    if ledger.runs:
        began = min(seqs[0] for seqs in ledger.runs.values())
        noted = await journals.in_progress(log, ledger.lane, began, ledger.next_test())
        for journal in noted.values():
            yield _Progress(_done(journal))
