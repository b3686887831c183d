"""Records that a flow is deactivated once a lane has stopped, or too many keys are held.

The runner holds a stopped lane back by itself, so nothing runs while this service is away.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import datetime

import structlog

from tidegate.basics import wall_clock
from tidegate.model import keys, stop_reasons, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import FlowDeactivated, LaneState
from tidegate.model.subjects import Lane
from tidegate.store import lanes, streams
from tidegate.store.errors import CannotRead
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.signals import LaneFailed
from tidegate.store.troubles import persist

logger = structlog.get_logger()

# A signal says which lane to look at. The log is read this often, in case one was lost.
_PAUSE = 2.0


def decide(
    catalog: Catalog, flow_id: str, states: Sequence[LaneState], now: datetime
) -> FlowDeactivated | None:
    flow = catalog.flows_by_id.get(flow_id)
    if flow is None or (switch := catalog.switch(flow)).off_because:
        return None
    for stop in filter(None, (catalog.stop(flow, state) for state in states)):
        reason = stop_reasons.of(stop)
        return FlowDeactivated(flow.name, flow.id, reason, now, stop.run_id, stop.trigger_id)
    # An activation frees every key, so a count from before it is outdated.
    held = sum(state.held for state in states if state.revision >= switch.activation)
    if held < keys.MAX_HELD:
        return None
    return FlowDeactivated(flow.name, flow.id, stop_reasons.TOO_MANY_HELD, now)


class StoppedFlows:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog
        self._position: int | None = None
        # These are the ids of the flows that may have to be deactivated.
        self._suspects: set[str] = set()
        self._signalled = asyncio.Event()

    def on_signal(self, signal: LaneFailed) -> None:
        self._suspects.add(signal.lane.flow_id)
        self._signalled.set()

    async def run_forever(self) -> None:
        while True:
            self._signalled.clear()
            await persist("record which flows have stopped", self.run_once)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._signalled.wait(), _PAUSE)

    async def run_once(self) -> None:
        """Looks at every lane the first time, and after that at those with a stop or held keys."""
        if self._position is None:
            end = await self._log.end(streams.RUNS)
            every = await self._log.counts(streams.RUNS, subjects.ALL_LANES)
            self._suspects.update(Lane.of(subject).flow_id for subject in every)
            self._position = end
        end = await self._log.end(streams.RUNS)
        async for entry in self._log.read_all(streams.RUNS, ">", self._position):
            self._position = entry.seq
            # Searching the bytes saves decoding every outcome. The lane's last event decides.
            failed = b'"stop":' in entry.data or b'"held":' in entry.data
            if failed and entry.subject.startswith("tidegate.runs."):
                self._suspects.add(Lane.of(entry.subject).flow_id)
            if entry.seq >= end:
                break
        looked_at = set(self._suspects)
        catalog = await self._catalog.catch_up() if looked_at else self._catalog.current
        for flow in filter(None, map(catalog.flows_by_id.get, looked_at)):
            await self._record(flow.id, catalog.lanes(flow))
        self._suspects -= looked_at

    async def _record(self, flow_id: str, its_lanes: list[Lane]) -> None:
        states = []
        for lane in its_lanes:
            # The runner holds an unreadable lane back and reports it. The others must not wait.
            with contextlib.suppress(CannotRead):
                states.append((await lanes.head(self._log, lane)).state)

        async def deactivate(catalog: Catalog) -> FlowDeactivated | None:
            if event := decide(catalog, flow_id, states, wall_clock.now()):
                logger.warning("flow_deactivated", flow=event.flow, reason=event.reason)
            return event

        if any(state.stop or state.held for state in states):
            await self._catalog.change(deactivate)
