"""Stores the triggers by which one flow starts another, and waits for their outcomes."""

import io
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from tidegate.basics import ranges
from tidegate.basics.errors import Invalid
from tidegate.basics.ids import new_id
from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.events import AppliedFlow, RunFinished, TriggerReceived
from tidegate.model.subjects import Lane
from tidegate.project import overrides
from tidegate.project.definitions import Kind
from tidegate.project.selectors import Request
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.store import lanes, signals, streams
from tidegate.store.errors import Duplicate
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log, unique
from tidegate.store.objects import Objects
from tidegate.store.troubles import persist
from tidegate_runner.lanes.decisions import SUCCEEDED


class ChildFlows:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog

    async def start(self, wanted: ChildWanted) -> ChildResult:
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
        event = replace(event, from_caller=wanted.from_caller)
        lane, doing = Lane(flow.name, flow.id), f'start the flow "{flow.name}" from a step'
        head = await persist(doing, lambda: lanes.load(self._log, lane))
        if wanted.wait and (reason := catalog.why_inactive(flow, head.state)):
            return _failed("", f"the flow is inactive ({reason})")
        # The body has its own retry, as storing it again would purge one that the child is reading.
        whole = await persist(doing, lambda: Objects(self._log).attach(event, wanted.body))
        seq = await persist(doing, lambda: store_once(self._log, flow, whole, event.trigger_id))
        if not wanted.wait:
            return ChildResult(event.trigger_id, Status.QUEUED)
        outcome = partial(self._outcome, lane, head.seq, event.trigger_id, seq)
        return await persist(f'wait for the flow "{flow.name}"', outcome)

    async def _outcome(self, lane: Lane, after: int, trigger_id: str, seq: int) -> ChildResult:
        while flow := self._catalog.current.flow_of(lane):
            head = await lanes.load(self._log, lane)
            async for entry in self._log.read_all(streams.RUNS, lane.subject, after):
                after, event = entry.seq, entry.decode()
                for outcome in event.triggers if isinstance(event, RunFinished) else ():
                    if outcome.id == trigger_id and outcome.status in SUCCEEDED:
                        return ChildResult(trigger_id, outcome.status)
                    if outcome.id == trigger_id and outcome.status.final:
                        ending = f"trigger {trigger_id} ended {outcome.status}"
                        cause = f": {outcome.error}" if outcome.error else ""
                        return _failed(trigger_id, ending + cause)
            catalog = self._catalog.current
            # A discard leaves no outcome, unless the child's run had begun already.
            discarded = not ranges.cover(catalog.kept(subjects.call_queue(flow.id), flow.id), seq)
            may_run = head.open_run and head.open_run.current in (seq, None)
            if discarded and not may_run and head.seq >= after:
                return _failed(trigger_id, f"trigger {trigger_id} was discarded")
            reason = catalog.why_inactive(flow, head.state)
            if reason and not head.open_run and head.seq >= after:
                return _failed(trigger_id, f"the flow is inactive ({reason})")
            await self._log.wait(streams.RUNS, after, lane.subject)
        return _failed(trigger_id, "the flow has been removed")


def new_trigger(kind: Kind, flow: AppliedFlow, content_type: str, revision: int) -> TriggerReceived:
    now, headers = datetime.now(UTC), [("content-type", content_type)]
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
