"""Finds the lanes that may have work and drives each in a task. An idle lane costs nothing."""

import asyncio
import contextlib
import time
from functools import partial

from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.subjects import Lane
from tidegate.service.life_cycle import Service
from tidegate.store import streams
from tidegate.store.requester import Message
from tidegate.store.signals import Wake
from tidegate.store.troubles import persist
from tidegate_runner.lanes.decisions import Cause
from tidegate_runner.lanes.lane_driver import LaneDriver
from tidegate_runner.lanes.run import ROLLBACK_SECONDS
from tidegate_runner.masks import Masks
from tidegate_runner.pool.pool import Pool
from tidegate_runner.presence import Presence

_SWEEP_SECONDS = 2.0
_LONGEST_REST = 60.0


class Dispatcher:
    def __init__(self, service: Service, presence: Presence, pool: Pool, masks: Masks) -> None:
        self._service = service
        self._log = service.log
        self._presence = presence
        self._pool = pool
        self._driver = LaneDriver(service, presence, pool, masks)
        self._driving: set[Lane] = set()
        self._poked: set[Lane] = set()
        self._owned_by_others: dict[Lane, str] = {}
        self._timers: dict[Lane, asyncio.TimerHandle] = {}
        self._swept_to = -1
        self._purged = 0
        self._counts: dict[str, int] = {}

    def on_wake(self, signal: Wake) -> None:
        for queue in signal.queues:
            self._wake(queue)

    def on_cancel(self, signal: Message) -> None:
        for run in self._driver.runs.values():
            if signal.subject.endswith(run.id):
                self._service.spawn(run.heed_cancel())

    def on_catalog(self, before: Catalog, after: Catalog) -> None:
        self._service.spawn(self._pool.refresh())
        dropped = set()
        if after.discards is not before.discards and before.revision:
            dropped = {discard.queue for discard in set(after.discards) - set(before.discards)}
        for queue in dropped:
            self._wake(queue)
        for lane, run in self._driver.runs.items():
            flow = after.flow_of(lane)
            reloaded = after.code_revision_of(lane.flow_id) != before.code_revision_of(lane.flow_id)
            if flow and dropped.intersection(after.queues(flow, lane)):
                run.heed_discards(after.revision)
            elif (
                not flow or after.why_inactive(flow) or reloaded or flow is not before.flow_of(lane)
            ):
                run.halt()
        # The first load is left to the sweep, which skips flows that have no triggers.
        for flow in after.flows.values() if self._swept_to >= 0 else ():
            if before.flows.get(flow.name) is not flow or before.switch(flow) != after.switch(flow):
                if flow.name in before.flows:
                    self._driver.with_own_triggers.add(flow.id)
                for lane in after.lanes(flow):
                    self._poke(lane)

    def on_beat(self) -> None:
        # While lanes wait for a worker, runs give theirs up after each cycle and queue again.
        for run in self._driver.runs.values() if self._pool.starved else ():
            run.yield_worker()
        for lane, runner in list(self._owned_by_others.items()):
            if self._presence.silence.is_gone(runner):
                self._poke(lane)

    def on_lapse(self) -> None:
        for run in self._driver.runs.values():
            run.interrupt(Cause.LEASE_LOST)

    async def sweep_forever(self) -> None:
        """Makes up for every signal that was lost, or that went to a runner that then died."""
        while True:
            await persist("look for waiting triggers", self._sweep, holds_triggers=True)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def wind_down(self) -> None:
        """Gives running cycles a few seconds to end. Any that is cut off runs again later."""
        for run in self._driver.runs.values():
            run.halt()
        await self._runs_ended(self._service.settings.stop_timeout)
        for run in self._driver.runs.values():
            run.interrupt(Cause.SHUTDOWN)
        await self._runs_ended(ROLLBACK_SECONDS + 1)

    async def _runs_ended(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._driver.runs:
                    await asyncio.sleep(0.02)

    async def _sweep(self) -> None:
        if self._swept_to < 0:
            # The first sweep visits every lane, since even a removed flow may have left a run open.
            for subject in await self._log.counts(streams.RUNS, subjects.ALL_LANES):
                self._poke(Lane.of(subject))
        state = (await self._log.info(streams.TRIGGERS)).state
        end, purged = state.last_seq, state.last_seq - state.messages
        if end != self._swept_to:
            counts: dict[str, int] = {}
            for pattern in subjects.WORKED_QUEUES:
                counts |= await self._log.counts(streams.TRIGGERS, pattern)
            await self._service.catalog.catch_up()
            # After a purge, a queue that has grown can have the count that it had before.
            known = self._counts if purged == self._purged else {}
            for queue, count in counts.items():
                if count != known.get(queue):
                    self._wake(queue)
            self._swept_to, self._counts, self._purged = end, counts, purged
        for lane in list(self._owned_by_others):
            self._poke(lane)
        for run in list(self._driver.runs.values()):
            if time.monotonic() - run.began > _SWEEP_SECONDS:
                await run.heed_cancel()

    def _wake(self, queue: str) -> None:
        if subjects.queue_kind(queue) != "webhook":
            self._driver.with_own_triggers.add(subjects.queue_owner(queue))
        for lane in self._service.catalog.current.active_lanes(queue):
            self._poke(lane)

    def _poke(self, lane: Lane) -> None:
        """Has the lane looked at. If a task is driving it already, that task looks once more."""
        self._poked.add(lane)
        if lane not in self._driving:
            self._driving.add(lane)
            self._service.spawn(self._drive(lane))

    async def _drive(self, lane: Lane) -> None:
        drive = partial(self._driver.drive, lane, partial(self._poked.discard, lane))
        while lane in self._poked:
            self._poked.discard(lane)
            rest = await persist("start a run", drive, holds_triggers=True)
            self._owned_by_others.pop(lane, None)
            if rest.owner:
                self._owned_by_others[lane] = rest.owner
            if timer := self._timers.pop(lane, None):
                timer.cancel()
            if rest.until:
                # A long wait is split up, as the wall clock can be set and a machine can sleep.
                pause = min(max(rest.until - time.time(), 0.001), _LONGEST_REST)
                self._timers[lane] = asyncio.get_running_loop().call_later(pause, self._poke, lane)
        self._driving.discard(lane)
