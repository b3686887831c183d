"""Stores the triggers by which one flow starts another, and waits for their outcomes."""

import io
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec.structs import replace

from tidegate import lanes, overrides, streams, stretches, subjects
from tidegate.answers import Duplicate, Refused
from tidegate.events import AppliedFlow, Kind, RunFinished, TriggerReceived
from tidegate.faults import Invalid
from tidegate.ids import new_id
from tidegate.lanes import Head
from tidegate.live_catalog import LiveCatalog
from tidegate.log import Log, unique
from tidegate.objects import Objects
from tidegate.selectors import Request
from tidegate.statuses import Status
from tidegate.subjects import Lane
from tidegate.troubles import Holdup, Trouble, persist
from tidegate_runner import ownership
from tidegate_runner.decisions import SUCCEEDED
from tidegate_runner.messages import ChildResult, ChildWanted


class Children:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog
        self._alarms: dict[Lane, Holdup] = {}

    async def start(self, wanted: ChildWanted) -> ChildResult:
        """Tries for as long as the broker is away: that is not the flow's error."""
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
        event = replace(
            self._trigger("flow", flow, wanted.content_type), from_caller=wanted.from_caller
        )
        lane, doing = Lane(flow.name, flow.id), f'start the flow "{flow.name}" from a step'
        head = await persist(doing, lambda: lanes.load(self._log, lane))
        if wanted.wait and (reason := catalog.why_inactive(flow, head.state)):
            return _failed("", f"the flow is inactive ({reason})")
        # Apart from the trigger: storing a body again would purge one that the child is reading.
        whole = await persist(doing, lambda: Objects(self._log).attach(event, wanted.body))
        seq = await persist(doing, lambda: self._store(flow, whole, event.trigger_id))
        if not wanted.wait:
            return ChildResult(event.trigger_id, Status.QUEUED)
        outcome = partial(self._outcome, lane, head.seq, event.trigger_id, seq)
        return await persist(f'wait for the flow "{flow.name}"', outcome)

    async def raise_alarms(self, lane: Lane, head: Head) -> Head:
        """Starts the `on_failure` flow. What a full store refuses stays pending in the lane."""
        catalog, pending = self._catalog.current, list(head.state.alarms)
        failed = catalog.flow_of(lane)
        flow = catalog.flows.get(failed.definition.on_failure or "") if failed else None
        try:
            while pending:
                alarm = pending[0]
                if flow:
                    body = {
                        "flow": lane.flow,
                        "triggerId": alarm.trigger_id,
                        "error": alarm.error,
                        "deactivated": alarm.deactivated,
                    }
                    event = self._trigger("alarm", flow, "application/json")
                    event = await Objects(self._log).attach(event, msgspec.json.encode(body))
                    await self._store(flow, event, alarm.run_id)
                del pending[0]
        except Refused as error:
            trouble = Trouble(f'cannot start on_failure of the flow "{lane.flow}"', str(error))
            self._alarms.setdefault(lane, Holdup()).set(trouble)
        else:
            self._alarms.pop(lane, Holdup()).set(None)
        if pending == head.state.alarms:
            return head
        state = replace(head.state, alarms=pending)
        return await ownership.append(self._log, head, lanes.restated(lane, state))

    def _trigger(self, kind: Kind, flow: AppliedFlow, content_type: str) -> TriggerReceived:
        now, revision = datetime.now(UTC), self._catalog.current.revision
        headers = [("content-type", content_type)]
        return TriggerReceived(new_id(), kind, now, revision, flow=flow.name, headers=headers)

    async def _store(self, flow: AppliedFlow, event: TriggerReceived, key: str) -> int:
        """The key makes the broker drop a second try of what it has stored."""
        queue = subjects.call_queue(flow.id)
        try:
            seq = await self._log.store(queue, self._log.encode(event), unique(key))
        except Duplicate as repeat:
            seq = repeat.seq
        await self._log.signal(subjects.WAKE, queue.encode())
        return seq

    async def _outcome(self, lane: Lane, after: int, trigger_id: str, seq: int) -> ChildResult:
        while flow := self._catalog.current.flow_of(lane):
            head = await lanes.load(self._log, lane)
            async for entry in self._log.read_all(streams.RUNS, lane.subject, after):
                after, event = entry.seq, entry.decode()
                for outcome in event.triggers if isinstance(event, RunFinished) else ():
                    if outcome.id == trigger_id and outcome.status in SUCCEEDED:
                        return ChildResult(trigger_id, outcome.status)
                    if outcome.id == trigger_id and outcome.status.final:
                        cause = f": {outcome.error}" if outcome.error else ""
                        return _failed(
                            trigger_id, f"trigger {trigger_id} ended {outcome.status}{cause}"
                        )
            catalog = self._catalog.current
            # A discard leaves no outcome, unless the child's run had begun already.
            discarded = not stretches.cover(
                catalog.kept(subjects.call_queue(flow.id), flow.id), seq
            )
            may_run = head.open_run and head.open_run.current in (seq, None)
            if discarded and not may_run and head.seq >= after:
                return _failed(trigger_id, f"trigger {trigger_id} was discarded")
            reason = catalog.why_inactive(flow, head.state)
            if reason and not head.open_run and head.seq >= after:
                return _failed(trigger_id, f"the flow is inactive ({reason})")
            await self._log.wait(streams.RUNS, after, lane.subject)
        return _failed(trigger_id, "the flow has been removed")


def _failed(trigger_id: str, error: str) -> ChildResult:
    return ChildResult(trigger_id, Status.ERROR, error)
