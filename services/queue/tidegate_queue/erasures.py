"""Overwrites all that the log holds of erased triggers.

An event that others share is stored again without them. Each pass works out afresh what is left,
so one that was killed halfway only repeats itself.
"""

import asyncio
import contextlib
from collections import defaultdict
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from tidegate.basics import ranges
from tidegate.model import subjects
from tidegate.model.catalog import Catalog, Dropper
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import (
    ERASED_LINE,
    ErasureProgressed,
    Event,
    EventsEmitted,
    EventsStaged,
    Line,
    OutputLogged,
    ResultsStored,
    StepsJournalled,
    TriggerEvent,
    TriggerParked,
    TriggerPaused,
    TriggersErased,
)
from tidegate.service.life_cycle import Service
from tidegate.store import outbox, streams
from tidegate.store.errors import NotDone, again_on_conflict
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Entry, Log
from tidegate.store.objects import Objects
from tidegate.store.requester import Message
from tidegate.store.troubles import persist
from tidegate_queue import write_offs
from tidegate_queue.write_offs import WriteOff

_SWEEP_SECONDS = 5.0
_NO_LINE = Line(datetime.fromtimestamp(0, UTC), "INFO", "", ERASED_LINE)


class Erasures:
    def __init__(self, service: Service) -> None:
        self._log = service.log
        self._catalog = service.catalog
        self._asked = asyncio.Event()

    def on_stored(self, _announcement: Message) -> None:
        self._asked.set()

    async def run_forever(self) -> None:
        while True:
            self._asked.clear()
            await persist("erase triggers", partial(carry_out, self._log, self._catalog))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _SWEEP_SECONDS)


@again_on_conflict
async def carry_out(log: Log, live: LiveCatalog) -> None:
    last = await log.last(streams.RUNS, subjects.ERASURE_PROGRESS)
    done = last.expect(ErasureProgressed).done if last else 0
    if pending := [entry async for entry in log.read_all(streams.RUNS, subjects.ERASED, done)]:
        requests = [entry.expect(TriggersErased) for entry in pending]
        await _write_off(log, await live.catch_up(), requests)
        await _Pass(log, requests, last.seq if last else 0, done).run(pending[-1].seq)


async def _write_off(log: Log, catalog: Catalog, requests: list[TriggersErased]) -> None:
    """A discard is forgotten in time, and its triggers will not be there to be written off then."""
    by_queue: dict[str, list[WriteOff]] = defaultdict(list)
    for one in (one for request in requests for one in request.triggers):
        if any(
            ranges.cover(some, one.facts.seq)
            for some in catalog.dropped.get(one.queue, {}).values()
        ):
            by_queue[one.queue].append(WriteOff(one.kind, one.webhook, one.facts))
    for queue, found in by_queue.items():
        await write_offs.record(log, queue, found, Dropper())


class _Pass:
    def __init__(self, log: Log, requests: list[TriggersErased], guard: int, done: int) -> None:
        self._log = log
        self._guard, self._done = guard, done
        self._triggers = [one for request in requests for one in request.triggers]
        self._ids = {one.facts.id for one in self._triggers}
        self._seqs = {one.facts.seq for one in self._triggers}
        # What a flow keeps under these further sequences belongs to their batches.
        self._of_flows: dict[str, set[int]] = {}
        for batch in (batch for request in requests for batch in request.batches):
            self._of_flows.setdefault(batch.flow_id, set(self._seqs)).add(batch.seq)

    async def run(self, until: int) -> None:
        log = self._log
        if any(one.facts.caused_by for one in self._triggers):
            await self._erase_emitted()
        async for entry in log.read_all(streams.TRIGGERS, subjects.ALL_DELAYED):
            if entry.subject.rpartition(".")[2] in self._ids:
                await self._erase_trigger(entry)
        # A tick has no content, and its queue counts on the last one.
        for one in self._triggers:
            if one.kind == "topic":
                await self._erase_copy_for_subscribers(one.facts.seq + 1, one.facts.id)
            if one.kind != "schedule" and (found := await log.at(streams.TRIGGERS, one.facts.seq)):
                await self._erase_trigger(found)
        for subject in (subjects.ALL_PARKED, subjects.PAUSED):
            async for entry in log.read_all(streams.RUNS, subject):
                copy = entry.decode_without_body()
                if isinstance(copy, TriggerParked | TriggerPaused) and copy.outcome.id in self._ids:
                    await self._erase_with_objects(streams.RUNS, entry.seq, copy.trigger)
        for subject in (subjects.ALL_OUTPUT, subjects.ALL_JOURNALS):
            async for entry in log.read_all(streams.RUNS, subject):
                await self._rewrite(entry)
        await log.append(subjects.ERASURE_PROGRESS, ErasureProgressed(until), after=self._guard)

    async def _erase_trigger(self, entry: Entry) -> None:
        event = entry.decode_without_body()
        if isinstance(event, TriggerEvent):
            await self._erase_with_objects(streams.TRIGGERS, entry.seq, event)
        elif isinstance(event, Unreadable):
            await self._log.delete(streams.TRIGGERS, entry.seq, erase=True)

    async def _erase_with_objects(self, stream: str, seq: int, trigger: TriggerEvent) -> None:
        for name in trigger.objects:
            await Objects(self._log).erase(name)
        await self._log.delete(stream, seq, erase=True)

    async def _erase_copy_for_subscribers(self, seq: int, trigger_id: str) -> None:
        entry = await self._log.at(streams.TRIGGERS, seq)
        if entry and subjects.topic_of(entry.subject) and trigger_id.encode() in entry.data[:100]:
            await self._log.delete(streams.TRIGGERS, seq, erase=True)

    async def _erase_emitted(self) -> None:
        """Once its events are in their topics, a part of an outbox is of no more use."""
        log = self._log
        async for entry in log.read_all(streams.RUNS, subjects.ALL_OUTBOXES):
            match entry.decode():
                case EventsStaged(events=events):
                    pass
                case EventsEmitted(emissions=emissions):
                    events = [event for emission in emissions for event in emission.events]
                case _:
                    continue
            if any(event.trigger_id in self._ids for event in events):
                await self._check_relayed(entry)
                await log.delete(streams.RUNS, entry.seq, erase=True)

    async def _check_relayed(self, part: Entry) -> None:
        log, flow_id = self._log, subjects.queue_owner(part.subject)
        relayed = (await outbox.position(log, flow_id)).after
        async for entry in log.read_all(streams.RUNS, subjects.outbox(flow_id), relayed):
            emissions = entry.expect(EventsEmitted).emissions
            if entry.seq == part.seq or any(part.seq in one.staged for one in emissions):
                raise NotDone("an erased event's cycle has others that are still in the outbox")

    async def _rewrite(self, entry: Entry) -> None:
        seqs = self._of_flows.get(subjects.queue_owner(entry.subject), self._seqs)
        is_theirs, rest = _without(entry.decode(), seqs)
        if is_theirs and rest:
            mark = (subjects.ERASURE_PROGRESS, ErasureProgressed(self._done), self._guard)
            self._guard = await self._log.append_together(mark, (entry.subject, rest, None)) - 1
        if is_theirs:
            await self._log.delete(streams.RUNS, entry.seq, erase=True)


def _without(event: object, seqs: set[int]) -> tuple[bool, Event | None]:
    """Tells whether the event has anything of theirs, and gives what it has of others."""
    match event:
        case OutputLogged(lines=lines) if any(line.seq in seqs for line in lines):
            lines = [_NO_LINE if line.seq in seqs else line for line in lines]
            is_empty = all(line.seq == ERASED_LINE for line in lines)
            return True, None if is_empty else replace(event, lines=lines)
        case ResultsStored(results=results) if seqs.intersection(results):
            results = {seq: one for seq, one in results.items() if seq not in seqs}
            return True, replace(event, results=results) if results else None
        case StepsJournalled(journals=journals) if seqs.intersection(journals):
            journals = {seq: one for seq, one in journals.items() if seq not in seqs}
            return True, replace(event, journals=journals) if journals else None
    return False, None
