"""Reads the triggers that a lane's engine asks for."""

from collections.abc import Callable
from math import inf

from tidegate.basics import ranges
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import TriggerEvent
from tidegate.store import streams
from tidegate.store.log import spacing_of
from tidegate_runner.engine.engine import Engine
from tidegate_runner.engine.key import Found, Waiting
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.orders import Fetch, Read
from tidegate_runner.lanes import filtering
from tidegate_runner.lanes.surroundings import Surroundings


class Reader:
    def __init__(self, around: Surroundings, engine: Engine, now: Callable[[], Moment]) -> None:
        self._around = around
        self._engine = engine
        self._now = now
        self._spacing: dict[str, float] = {}

    async def carry_out(self, order: Read | Fetch) -> None:
        if isinstance(order, Fetch):
            found = await self.fetch(order.seqs)
            self._engine.queues.fetched(order, found, self._now())
        else:
            await self._read(order)

    async def fetch(self, seqs: list[int]) -> dict[int, TriggerEvent | None]:
        async with self._around.reading:
            entries = await self._around.log.each_at(streams.TRIGGERS, seqs)
        return {seq: entry and entry.expect(TriggerEvent) for seq, entry in entries.items()}

    async def _read(self, read: Read) -> None:
        around, queue, until, found = self._around, read.queue, read.after, []
        async with around.reading:
            entries, more = await around.log.read_on(
                streams.TRIGGERS, queue, read.after, read.limit, self._spacing.get(queue, inf)
            )
        if (spacing := spacing_of(read.after, entries)) < inf:
            self._spacing[queue] = spacing
        for entry in entries:
            if isinstance(event := entry.decode(), TriggerEvent):
                found.append(Waiting(entry.seq, event))
            elif isinstance(event, Unreadable) and self._is_wanted(queue, entry.seq):
                # What lies before it can run. Then it holds its queue up, and is reported.
                if until == read.after:
                    entry.expect(TriggerEvent)
                more = True
                break
            until = entry.seq
        # No trigger is run under older definitions than its gateway knew.
        revision = max((trigger.revision for _, trigger in found), default=0)
        await around.catalog.at_least(revision)
        matches = await self._matches(queue, found)
        self._engine.queues.found(read, Found(found, matches), until, more, self._now())

    async def _matches(self, queue: str, found: list[Waiting]) -> dict[int, bool | None]:
        """Follows the catalog too, so that the answer holds for the definition in force."""
        flow, matches = None, dict[int, bool | None]()
        self.follow_catalog()
        while flow != (terms := self._engine.terms).definition:
            flow = terms.definition
            if flow.gathering and flow.when and queue == terms.fed:
                each = await filtering.matches(self._around.log, flow, [t for _, t in found])
                matches = dict(zip((seq for seq, _ in found), each, strict=True))
            else:
                matches = {}
        return matches

    def follow_catalog(self) -> None:
        engine, catalog = self._engine, self._around.catalog.current
        if engine.terms.catalog is not catalog:
            engine.follow(catalog, self._now())
            # No signal comes for what is stored while a flow is inactive.
            self.wake_own()

    def wake_own(self) -> None:
        terms = self._engine.terms
        if terms.fed is None or terms.flow.id in self._around.with_own_triggers:
            self._engine.queues.wake_own(self._now())

    def _is_wanted(self, queue: str, seq: int) -> bool:
        flow_id = self._engine.terms.flow.id
        return ranges.cover(self._around.catalog.current.kept(queue, flow_id), seq)
