"""Stores the triggers by which one flow starts another, and waits for their outcomes."""

import asyncio
import io
from datetime import UTC, datetime

from msgspec.structs import replace

from tidegate import lanes, overrides, streams, subjects
from tidegate.events import AppliedFlow, RunFinished, TriggerReceived
from tidegate.faults import Invalid
from tidegate.ids import new_id
from tidegate.live_catalog import LiveCatalog
from tidegate.log import RETRY_PAUSE, Log, Unavailable
from tidegate.objects import INLINE_LIMIT, Objects
from tidegate.selectors import Request
from tidegate.statuses import Status
from tidegate.subjects import Lane
from tidegate_runner.messages import ChildResult, ChildWanted

_FINE = (Status.SUCCESS, Status.WARNING, Status.SKIPPED)


class Children:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog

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
        event = TriggerReceived(
            trigger_id=new_id(),
            kind="flow",
            received_at=datetime.now(UTC),
            revision=catalog.revision,
            flow=flow.name,
            headers=headers,
            from_caller=wanted.from_caller,
        )
        lane, head = Lane(flow.name, flow.id), None
        while head is None:
            try:
                head = await lanes.load(self._log, lane)
            except Unavailable:
                await asyncio.sleep(RETRY_PAUSE)
        if wanted.wait and (reason := catalog.why_inactive(flow, head.state)):
            return _failed("", f"the flow is inactive ({reason})")
        await self.store(flow, event, wanted.body)
        if not wanted.wait:
            return ChildResult(event.trigger_id, Status.QUEUED)
        return await self._outcome(lane, head.seq, event.trigger_id)

    async def store(self, flow: AppliedFlow, event: TriggerReceived, body: bytes) -> None:
        queue, large = subjects.call_queue(flow.id), len(body) > INLINE_LIMIT
        event = replace(event, size=len(body), body=b"" if large else body)
        event = replace(event, object=event.trigger_id if large else None)
        after = None
        while True:
            try:
                if after is None:
                    if event.object:
                        await Objects(self._log).put(event.object, io.BytesIO(body))
                    after = await self._log.end(streams.TRIGGERS)
                elif await self._is_stored(queue, after, event.trigger_id):
                    break
                # The id makes the broker drop a first try that turns up after all.
                unique = {"Nats-Msg-Id": event.trigger_id}
                await self._log.store(queue, self._log.encode(event), unique)
                break
            except Unavailable:
                await asyncio.sleep(RETRY_PAUSE)
        await self._log.signal(subjects.WAKE, queue.encode())

    async def _is_stored(self, queue: str, after: int, trigger_id: str) -> bool:
        async for entry in self._log.read_all(streams.TRIGGERS, queue, after):
            if getattr(entry.decode(), "trigger_id", None) == trigger_id:
                return True
        return False

    async def _outcome(self, lane: Lane, after: int, trigger_id: str) -> ChildResult:
        while self._catalog.current.flow_of(lane):
            try:
                async for entry in self._log.read_all(streams.RUNS, lane.subject, after):
                    after, event = entry.seq, entry.decode()
                    for outcome in event.triggers if isinstance(event, RunFinished) else ():
                        if outcome.id == trigger_id and outcome.status in _FINE:
                            return ChildResult(trigger_id, outcome.status)
                        if outcome.id == trigger_id and outcome.status.final:
                            cause = f": {outcome.error}" if outcome.error else ""
                            return _failed(
                                trigger_id, f"trigger {trigger_id} ended {outcome.status}{cause}"
                            )
                await self._log.wait(streams.RUNS, after, lane.subject)
            except Unavailable:
                await asyncio.sleep(RETRY_PAUSE)
        return _failed(trigger_id, "the flow has been removed")


def _failed(trigger_id: str, error: str) -> ChildResult:
    return ChildResult(trigger_id, Status.ERROR, error)
