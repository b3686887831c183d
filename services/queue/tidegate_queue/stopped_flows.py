"""Records that a flow is deactivated once a failure has stopped one of its lanes.

The runner holds the lane back by itself, so nothing runs while this service is away.
"""

import asyncio
from datetime import UTC, datetime

import structlog

from tidegate.model import subjects
from tidegate.model.catalog import Catalog, stop_reason
from tidegate.model.events import FlowDeactivated, LaneState
from tidegate.model.subjects import Lane
from tidegate.store import lanes, streams
from tidegate.store.errors import CannotRead
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.troubles import persist

logger = structlog.get_logger()

_PAUSE = 0.05


def decide(catalog: Catalog, lane: Lane, state: LaneState, now: datetime) -> FlowDeactivated | None:
    flow = catalog.flow_of(lane)
    if flow is None or catalog.switch(flow).off_because:
        return None
    if (stop := catalog.stop(flow, state)) is None:
        return None
    return FlowDeactivated(flow.name, flow.id, stop_reason(stop), now, stop.run_id, stop.trigger_id)


class StoppedFlows:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog
        self._position: int | None = None

    async def run_forever(self) -> None:
        async def look_and_wait() -> None:
            await self.run_once()
            await asyncio.sleep(_PAUSE)
            await self._log.wait(streams.RUNS, self._position or 0)

        while True:
            await persist("record which flows have stopped", look_and_wait)

    async def run_once(self) -> None:
        """Looks at every lane the first time, and after that at those with a new stop."""
        if self._position is None:
            position = await self._log.end(streams.RUNS)
            suspects = set(await self._log.counts(streams.RUNS, subjects.ALL_LANES))
        else:
            position, suspects = self._position, set()
            for entry in await self._log.read(streams.RUNS, ">", position, 1000):
                position = entry.seq
                # Searching the bytes saves decoding every outcome. The lane's last event decides.
                if b'"stop":' in entry.data and entry.subject.startswith("tidegate.runs."):
                    suspects.add(entry.subject)
        for subject in suspects:
            await self._record(Lane.of(subject))
        self._position = position

    async def _record(self, lane: Lane) -> None:
        try:
            state = (await lanes.load(self._log, lane)).state
        except CannotRead:
            # The runner holds that lane back and reports it. The other lanes must not wait.
            return

        async def deactivate(catalog: Catalog) -> FlowDeactivated | None:
            if event := decide(catalog, lane, state, datetime.now(UTC)):
                logger.warning("flow_deactivated", flow=event.flow, reason=event.reason)
            return event

        if state.stop:
            await self._catalog.change(deactivate)
