"""Stores each instant of each schedule once. Schedulers need no leader: the append is guarded."""

import asyncio
from datetime import datetime, timedelta

import structlog
from prometheus_client import Histogram

from tidegate.basics import ranges, times, wall_clock
from tidegate.basics.errors import Invalid
from tidegate.basics.ids import new_id
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow, RunDue, TickSkipped
from tidegate.model.subjects import Lane
from tidegate.project.schedules.timetable import Timetable
from tidegate.service.metrics import SECONDS, registry
from tidegate.store import lanes, signals
from tidegate.store.errors import Conflict, Unavailable
from tidegate.store.group_commit import GroupCommit
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log, guard
from tidegate.store.ticks import LastTick, last_tick
from tidegate.store.troubles import persist
from tidegate_scheduler import decisions
from tidegate_scheduler.agenda import Agenda
from tidegate_scheduler.decisions import Tick

logger = structlog.get_logger()

_lateness = Histogram(
    "tidegate_schedule_lateness_seconds",
    "From an instant until its RunDue is stored.",
    buckets=SECONDS,
    registry=registry,
)

_AT_ONCE = 512
_WAKE_AT_ONCE = 10_000
# A replica that starts just after an instant must not call it missed while another is storing it.
_START_GRACE = timedelta(seconds=1)
_LONGEST_LOOK_BACK = 20.0


class Ticks:
    def __init__(self, log: Log, catalog: LiveCatalog) -> None:
        self._log = log
        self._catalog = catalog
        self._commit = GroupCommit(log)
        self._agenda = Agenda()
        self._last_ticks: dict[str, LastTick] = {}
        self._tables: dict[str, Timetable] = {}
        self._working_since = wall_clock.now() - _START_GRACE
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._in_progress: set[str] = set()
        self._due_again: set[str] = set()
        self._to_wake: set[str] = set()

    def on_catalog(self, before: Catalog, after: Catalog) -> None:
        for flow_id in self._tables.keys() - after.flows_by_id.keys():
            del self._tables[flow_id]
            self._last_ticks.pop(flow_id, None)
        for flow in after.flows.values():
            if before.flows.get(flow.name) is not flow or before.switch(flow) != after.switch(flow):
                self._learn(after, flow)

    def _learn(self, catalog: Catalog, flow: AppliedFlow) -> None:
        self._tables.pop(flow.id, None)
        try:
            table, since = catalog.timetable(flow), catalog.ticks_count_from(flow)
        except Invalid as error:
            # This machine may lack a time zone that the gateway knew.
            logger.error("schedule_unusable", flow=flow.name, error=str(error))
            return
        if table and since and (first := table.next(min(since, wall_clock.now()))):
            self._tables[flow.id] = table
            self._agenda.put(flow.id, first.timestamp())
            # Guessing that no tick is stored saves a read. A wrong guess only causes a Conflict.
            if first > wall_clock.now():
                self._last_ticks.setdefault(flow.id, LastTick())

    async def run_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                flow_id = await self._agenda.next_due()
                if flow_id in self._in_progress:
                    self._due_again.add(flow_id)
                    continue
                await self._slots.acquire()
                self._in_progress.add(flow_id)
                tasks.create_task(self._handle_due(flow_id))

    async def _handle_due(self, flow_id: str) -> None:
        try:
            wake_at = await persist("store a tick", lambda: self._try_once(flow_id))
        except Conflict:
            self._last_ticks.pop(flow_id, None)
            wake_at = wall_clock.seconds()
        finally:
            self._slots.release()
            self._in_progress.discard(flow_id)
        if flow_id in self._due_again:
            self._due_again.discard(flow_id)
            wake_at = wall_clock.seconds()
        # If it is on the agenda already, its definition has changed meanwhile.
        if wake_at is not None and not self._agenda.has(flow_id):
            self._agenda.put(flow_id, wake_at)
        await self._wake_runners()

    async def _try_once(self, flow_id: str) -> float | None:
        try:
            return await self.run_once(flow_id)
        except Unavailable:
            # The tick may have been stored, and those that pass meanwhile count as missed.
            self._last_ticks.pop(flow_id, None)
            self._working_since = wall_clock.now() - _START_GRACE
            raise

    async def run_once(self, flow_id: str) -> float | None:
        """Stores what is due for one flow, and tells when to look at it again."""
        catalog = self._catalog.current
        flow, table = catalog.flows_by_id.get(flow_id), self._tables.get(flow_id)
        since = catalog.ticks_count_from(flow) if flow else None
        if not (flow and table and since and flow.definition.schedule):
            return None
        if (last := self._last_ticks.get(flow_id)) is None:
            last = self._last_ticks[flow_id] = await last_tick(self._log, flow_id)
        cursor = self._cursor(last, since)
        if last.unstarted and not await self._waits(flow, last.unstarted):
            last.unstarted = 0
        now, missed = wall_clock.now(), flow.definition.schedule.missed
        one_waits = last.unstarted > 0
        ticks = decisions.decide(table, missed, cursor, now, self._working_since, one_waits)
        if self._catalog.current is not catalog:
            return wall_clock.seconds()
        for tick in ticks:
            await self._store(catalog, flow, last, tick)
        following = table.next(max(last.cursor or cursor, cursor))
        if following is None:
            return None
        # Whether the run has started is checked between ticks, which saves the next one a read.
        look_back = min((following - now).total_seconds() / 2, _LONGEST_LOOK_BACK)
        return now.timestamp() + look_back if ticks and last.unstarted else following.timestamp()

    def _cursor(self, last: LastTick, since: datetime) -> datetime:
        """Returns the last instant dealt with. One from a wrong clock must not silence the flow."""
        cursor, now = max(last.cursor or since, since), wall_clock.now()
        # A scheduler that is itself behind would fire instants a second time.
        if not times.is_from_wrong_clock(cursor, now) or wall_clock.is_in_doubt():
            return cursor
        if last.cursor is None or times.is_from_wrong_clock(last.cursor, now):
            logger.warning("clock_was_ahead", schedule_stood_at=cursor.isoformat())
            last.cursor = now
        return last.cursor

    async def heed_clock_forever(self) -> None:
        """Looks at every schedule again when the clock is set back, as the agenda is then stale."""
        while True:
            before = wall_clock.now()
            await asyncio.sleep(1)
            if times.is_from_wrong_clock(before, wall_clock.now()):
                self._working_since = wall_clock.now()
                for flow_id in self._tables:
                    self._agenda.put(flow_id, wall_clock.seconds())

    async def _waits(self, flow: AppliedFlow, seq: int) -> bool:
        ledger = await lanes.ledger(self._log, Lane(flow.name, flow.id))
        async for started, *_ in lanes.open_runs(self._log, ledger):
            if seq in (started.tick, started.current):
                return False
        left = self._catalog.current.waiting(flow, ledger.head.state, subjects.tick_queue(flow.id))
        return ranges.cover(left, seq)

    async def _store(self, catalog: Catalog, flow: AppliedFlow, last: LastTick, tick: Tick) -> None:
        queue = subjects.tick_queue(flow.id)
        event: RunDue | TickSkipped
        if reason := tick.skipped_because:
            event = TickSkipped(
                new_id(), flow.name, tick.due_at, reason, tick.ticks, tick.through, last.unstarted
            )
        else:
            event = RunDue(
                trigger_id=new_id(),
                kind="schedule",
                received_at=wall_clock.now(),
                revision=catalog.revision,
                webhook=flow.definition.source,
                flow=flow.name,
                due_at=tick.due_at,
                sets_last_runtime=True,
                ticks=tick.ticks,
                through=tick.through,
            )
        last.seq = await self._commit.store(queue, self._log.encode(event), guard(last.seq))
        last.cursor = tick.through or tick.due_at
        if not reason:
            _lateness.observe(wall_clock.seconds() - tick.due_at.timestamp())
            last.unstarted = last.seq
            self._to_wake.add(queue)

    async def _wake_runners(self) -> None:
        """Wakes runners once for ticks due together, so that their runs do not slow the storing."""
        if self._to_wake and (not self._in_progress or len(self._to_wake) >= _WAKE_AT_ONCE):
            queues, self._to_wake = self._to_wake, set()
            await signals.wake(self._log, *queues)
