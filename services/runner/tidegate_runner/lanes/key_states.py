"""Keeps a runner's file of states current. A flow that has never saved one costs no read."""

import asyncio
from functools import partial

from tidegate.model import subjects
from tidegate.service.life_cycle import Service
from tidegate.store import streams
from tidegate.store.states import States
from tidegate.store.troubles import persist

_SWEEP_SECONDS = 5.0
_READING = "read the flows' state"


class KeyStates:
    def __init__(self, service: Service) -> None:
        self._log = service.log
        self._catalog = service.catalog
        self.file = States(service.log, service.settings.folder("states"), "runner")
        self._counts: dict[str, int] = {}
        self.flows: set[str] = set()
        self._listed_at = -1
        self._listing = asyncio.Lock()

    async def _list(self) -> set[str]:
        """Returns the flows whose states have changed since the last call."""
        revision, before = self._catalog.current.revision, self._counts
        self._counts = await self._log.counts(streams.RUNS, subjects.ALL_STATES)
        self._listed_at = revision
        self.flows |= set(map(subjects.queue_owner, self._counts))
        return {subjects.queue_owner(s) for s, n in self._counts.items() if before.get(s) != n}

    async def prepare(self, flow_id: str, *, saves_state: bool) -> None:
        """Call it before a lane's first cycle, and again when the definitions have changed.

        A change can bring the lane keys whose states another lane has saved.
        """
        async with self._listing:
            if self._listed_at != self._catalog.current.revision:
                await persist(_READING, self._list, holds_triggers=True)
        if saves_state or flow_id in self.flows:
            await self.catch_up(flow_id)

    async def catch_up(self, flow_id: str) -> None:
        self.flows.add(flow_id)
        await persist(_READING, partial(self.file.catch_up, flow_id), holds_triggers=True)

    async def follow_forever(self) -> None:
        """Reads what other runners save, so that a takeover has little left to read."""

        async def follow() -> None:
            changed = await self._list()
            if not self.flows:
                return
            folded, present = self.file.flows, (await self._catalog.catch_up()).flows_by_id
            for flow_id in changed & present.keys():
                await self.file.catch_up(flow_id)
            for flow_id in folded - present.keys():
                self.file.forget(flow_id)

        while True:
            await persist(_READING, follow)
            await asyncio.sleep(_SWEEP_SECONDS)
