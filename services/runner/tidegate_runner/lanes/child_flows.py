"""Stores the triggers by which one flow starts another, and waits for their outcomes."""

import asyncio
import io
from itertools import chain

from msgspec.structs import replace

from tidegate.basics import ranges, wall_clock
from tidegate.basics.errors import Invalid
from tidegate.basics.ids import new_id
from tidegate.basics.statuses import SUCCEEDED, Status
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import (
    AppliedFlow,
    LaneEvent,
    PausesEnded,
    RunEvent,
    RunFinished,
    RunProgressed,
    TriggerReceived,
)
from tidegate.model.ledger import Head
from tidegate.model.subjects import Lane
from tidegate.project import overrides
from tidegate.project.definitions import Kind
from tidegate.project.selectors import Request
from tidegate.service.life_cycle import Service
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.store import lanes, signals, streams
from tidegate.store.errors import Duplicate
from tidegate.store.log import Log, unique
from tidegate.store.objects import Objects
from tidegate.store.troubles import persist


class _Awaited:
    """Holds the triggers of one flow that steps wait for, so that one reader serves them all."""

    def __init__(self, head: Head) -> None:
        self.after, self.state = head.seq, head.state
        self.results: dict[str, asyncio.Future[ChildResult]] = {}
        self.seqs: dict[str, int] = {}
        self.running: dict[str, list[int]] = {}
        # These have paused at these sequences. Ends of pauses have been read up to `ends_after`.
        self.paused: dict[int, str] = {}
        self.ends_after = 0

    def settle(self, trigger_id: str, result: ChildResult) -> None:
        if (future := self.results.get(trigger_id)) and not future.done():
            future.set_result(result)


class ChildFlows:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._log = service.log
        self._catalog = service.catalog
        self._awaited: dict[Lane, _Awaited] = {}

    async def start(self, wanted: ChildWanted, depth: int) -> ChildResult:
        """Keeps trying while the broker is away, since an outage is not the flow's error."""
        catalog = self._catalog.current
        flow = catalog.flows.get(wanted.flow)
        if flow is None:
            return _failed("", "the flow has been removed")
        headers = [("content-type", wanted.content_type)]
        request = Request(headers, "", io.BytesIO(wanted.body), contents=False)
        table = overrides.slots(catalog.variables, flow.definition)
        try:
            overrides.find("flow", flow.definition, table, request)
        except Invalid as error:
            return _failed("", "; ".join(map(str, error.faults)))
        event = new_trigger("flow", flow, wanted.content_type, catalog.revision)
        event = replace(event, from_caller=wanted.from_caller, depth=depth)
        lane, doing = Lane(flow.name, flow.id), f'start the flow "{flow.name}" from a step'
        if not wanted.wait:
            await self._store(flow, event, wanted.body, doing)
            return ChildResult(event.trigger_id, Status.QUEUED)
        head = await persist(doing, lambda: lanes.head(self._log, lane))
        if reason := catalog.why_inactive(flow, head.state):
            return _failed("", f"the flow is inactive ({reason})")
        if (awaited := self._awaited.get(lane)) is None:
            awaited = self._awaited[lane] = _Awaited(head)
            self._service.spawn(self._follow(lane, awaited))
        result = awaited.results[event.trigger_id] = asyncio.Future[ChildResult]()
        try:
            awaited.seqs[event.trigger_id] = await self._store(flow, event, wanted.body, doing)
            return await result
        finally:
            del awaited.results[event.trigger_id]
            awaited.seqs.pop(event.trigger_id, None)

    async def _store(
        self, flow: AppliedFlow, event: TriggerReceived, body: bytes, doing: str
    ) -> int:
        # The body has its own retry, as storing it again would purge one that the child is reading.
        whole = await persist(doing, lambda: Objects(self._log).attach(event, body))
        return await persist(doing, lambda: store_once(self._log, flow, whole, event.trigger_id))

    async def _follow(self, lane: Lane, awaited: _Awaited) -> None:
        async def look_and_wait() -> None:
            catalog = self._catalog.current
            async for entry in self._log.read_all(streams.RUNS, lane.subject, awaited.after):
                awaited.after = entry.seq
                if isinstance(event := entry.decode(), LaneEvent):
                    _note(awaited, event)
                    if awaited.paused and not awaited.ends_after:
                        awaited.ends_after = entry.seq
            if awaited.paused:
                await self._note_ended_pauses(lane, awaited)
            _give_up(awaited, catalog, lane)
            if not all(result.done() for result in awaited.results.values()):
                await self._log.wait(streams.RUNS, awaited.after, lane.subject)

        while awaited.results:
            await persist(f'wait for the flow "{lane.flow}"', look_and_wait)
        del self._awaited[lane]

    async def _note_ended_pauses(self, lane: Lane, awaited: _Awaited) -> None:
        """A trigger that is discarded during its pause gets no outcome in its lane."""
        async for entry in self._log.read_all(
            streams.RUNS, subjects.PAUSES_ENDED, awaited.ends_after
        ):
            if isinstance(event := entry.decode(), PausesEnded):
                for seq in event.pauses.get(lane.flow_id, ()):
                    if (ended := awaited.paused.pop(seq, None)) and event.reason:
                        awaited.settle(ended, _failed(ended, f"trigger {ended} was discarded"))
            awaited.ends_after = entry.seq
        awaited.ends_after = awaited.ends_after if awaited.paused else 0


def _note(awaited: _Awaited, event: LaneEvent) -> None:
    awaited.state = event.state
    if isinstance(event, RunFinished):
        awaited.running.pop(event.run_id, None)
    elif isinstance(event, RunEvent):
        awaited.running[event.run_id] = event.running
    for outcome in event.triggers if isinstance(event, RunFinished | RunProgressed) else ():
        if outcome.status in SUCCEEDED:
            awaited.settle(outcome.id, ChildResult(outcome.id, outcome.status))
        elif outcome.pause and outcome.id in awaited.results:
            awaited.paused[outcome.seq] = outcome.id
        elif outcome.status.final:
            cause = f": {outcome.error}" if outcome.error else ""
            ending = f"trigger {outcome.id} ended {outcome.status}{cause}"
            awaited.settle(outcome.id, _failed(outcome.id, ending))


def _give_up(awaited: _Awaited, catalog: Catalog, lane: Lane) -> None:
    """Fails the waits for triggers that will get no outcome."""
    flow, running = catalog.flow_of(lane), set(chain(*awaited.running.values()))
    inactive = flow and catalog.why_inactive(flow, awaited.state)
    kept = catalog.kept(subjects.call_queue(lane.flow_id), lane.flow_id)
    for trigger_id, seq in awaited.seqs.items():
        if flow is None:
            awaited.settle(trigger_id, _failed(trigger_id, "the flow has been removed"))
        elif seq not in running and not ranges.cover(kept, seq):
            awaited.settle(trigger_id, _failed(trigger_id, f"trigger {trigger_id} was discarded"))
        elif seq not in running and inactive:
            awaited.settle(trigger_id, _failed(trigger_id, f"the flow is inactive ({inactive})"))


def new_trigger(kind: Kind, flow: AppliedFlow, content_type: str, revision: int) -> TriggerReceived:
    now, headers = wall_clock.now(), [("content-type", content_type)]
    return TriggerReceived(new_id(), kind, now, revision, flow=flow.name, headers=headers)


async def store_once(log: Log, flow: AppliedFlow, event: TriggerReceived, key: str) -> int:
    """Stores a trigger and wakes a runner. The key lets the broker drop a repeat of it."""
    queue = subjects.call_queue(flow.id)
    try:
        seq = await log.store(queue, log.encode(event), unique(key))
    except Duplicate as repeat:
        seq = repeat.seq
    await signals.wake(log, queue)
    return seq


def _failed(trigger_id: str, error: str) -> ChildResult:
    return ChildResult(trigger_id, Status.ERROR, error)
