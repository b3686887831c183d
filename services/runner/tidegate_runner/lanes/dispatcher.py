"""Finds the lanes that may have work, and gives each a loop. An idle lane costs nothing."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import CancelRequested
from tidegate.model.state_requests import PATIENCE_SECONDS, StateAnswer, StateRequest
from tidegate.model.subjects import Lane
from tidegate.store import signals, streams
from tidegate.store.errors import Unavailable
from tidegate.store.requester import Message
from tidegate.store.signals import Wake
from tidegate.store.troubles import persist
from tidegate_runner.engine.engine import Engine
from tidegate_runner.engine.orders import Edit
from tidegate_runner.engine.runs import Cause
from tidegate_runner.lanes.lane_loop import LaneLoop
from tidegate_runner.lanes.surroundings import Surroundings
from tidegate_runner.pool.worker_process import ROLLBACK_SECONDS

_SWEEP_SECONDS = 2.0
# A lane stays in memory this long after its last work, which saves reading it for the next.
_KEPT_SECONDS = 3.0


class Dispatcher:
    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self._service = around.service
        self._log = around.log
        self._loops: dict[Lane, LaneLoop] = {}
        self._swept_to = -1
        self._purged = 0
        self._counts: dict[str, int] = {}
        self._cancels_read_to: int | None = None

    def on_wake(self, signal: Wake) -> None:
        """Passes the signal on for lanes that another runner had, since only one runner gets it."""
        for queue in signal.queues:
            for loop in self._fed_by(queue):
                if loop.owner:
                    forward = signals.send(self._log, subjects.wake(loop.owner), Wake([queue]))
                    self._service.spawn(forward)
                else:
                    loop.wake(queue)

    def on_forwarded_wake(self, signal: Wake) -> None:
        for queue in signal.queues:
            for loop in self._fed_by(queue):
                # It is not passed on again, or two runners could do that for ever.
                if loop.owner:
                    loop.poke()
                else:
                    loop.wake(queue)

    def on_cancel(self, _: Message) -> None:
        async def heed() -> None:
            # An outage can be ignored here, because the sweep asks again and reports it.
            with contextlib.suppress(Unavailable):
                await self._heed_cancels()

        self._service.spawn(heed())

    async def on_state_request(self, request: StateRequest) -> AsyncIterator[StateAnswer]:
        lane, states = request.lane, self._around.states
        if request.new is None:
            await states.catch_up(lane.flow_id)
            yield StateAnswer(states.file.get(lane.flow_id, request.key))
        elif await (loop := self._loop(lane)).edit(
            Edit(request.key, request.new), PATIENCE_SECONDS
        ):
            yield StateAnswer(request.new)
        else:
            yield StateAnswer(owner=loop.owner)

    def on_catalog(self, before: Catalog, after: Catalog) -> None:
        self._service.spawn(self._around.pool.refresh())
        for loop in self._at_work():
            loop.poke()
        # The first load is left to the sweep, which skips flows that have no triggers.
        if self._swept_to < 0:
            return
        if after.discards is not before.discards:
            for queue in {discard.queue for discard in set(after.discards) - set(before.discards)}:
                for _, lane in (*before.readers(queue), *after.readers(queue)):
                    self._loop(lane).poke()
        for flow in after.flows.values():
            was = (before.flows.get(flow.name), before.switch(flow), before.retries.get(flow.id))
            if was != (flow, after.switch(flow), after.retries.get(flow.id)):
                if flow.name in before.flows:
                    self._around.with_own_triggers.add(flow.id)
                for lane in after.lanes(flow):
                    self._loop(lane).poke()

    def on_beat(self) -> None:
        pool, silence = self._around.pool, self._around.presence.silence
        pool.on_beat()
        starved = pool.is_starved
        for loop in list(self._loops.values()):
            if loop.owner and silence.is_gone(loop.owner):
                loop.poke()
            elif starved and loop.resting_since is None:
                # While lanes wait for a worker, runs give theirs up and queue again.
                loop.tell(Engine.yield_workers)
                loop.report_long_wait()

    def on_lapse(self) -> None:
        self._cut_off(Cause.LEASE_LOST)

    async def sweep_forever(self) -> None:
        """Makes up for every signal that was lost, or that went to a runner that then died."""
        while True:
            await persist("look for waiting triggers", self._sweep, holds_triggers=True)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def wind_down(self) -> None:
        """Gives cycles in progress time to end. Any that is cut off runs again later."""
        for loop in self._at_work():
            loop.tell(Engine.halt)
        await self._runs_ended(self._service.settings.stop_timeout)
        self._cut_off(Cause.SHUTDOWN)
        await self._runs_ended(ROLLBACK_SECONDS + 1)

    def _cut_off(self, cause: Cause) -> None:
        for loop in self._at_work():
            loop.tell(lambda engine, now: engine.cut_off(cause, now))

    async def _runs_ended(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while any(loop.has_runs for loop in self._loops.values()):
                    await asyncio.sleep(0.02)

    async def _sweep(self) -> None:
        state = (await self._log.info(streams.TRIGGERS)).state
        if self._swept_to < 0:
            self._cancels_read_to = await self._log.end(streams.RUNS)
            # The first sweep visits every lane, since even a removed flow may have left a run open.
            for subject in await self._log.counts(streams.RUNS, subjects.ALL_LANES):
                self._loop(Lane.of(subject)).poke()
        end, purged = state.last_seq, state.last_seq - state.messages
        if end != self._swept_to:
            counts: dict[str, int] = {}
            for pattern in subjects.WORKED_QUEUES:
                counts |= await self._log.counts(streams.TRIGGERS, pattern)
            await self._service.catalog.catch_up()
            # After a purge, a queue that has grown can have the count that it had before.
            known = self._counts if purged == self._purged else {}
            for queue in (queue for queue, count in counts.items() if count != known.get(queue)):
                for loop in self._fed_by(queue):
                    loop.wake(queue)
            self._swept_to, self._counts, self._purged = end, counts, purged
        long_ago = time.monotonic() - _KEPT_SECONDS
        for lane, loop in list(self._loops.items()):
            if loop.owner:
                loop.poke()
            elif loop.can_go and (loop.resting_since or 0) < long_ago:
                del self._loops[lane]
        if any(loop.has_runs for loop in self._loops.values()):
            await self._heed_cancels()

    async def _heed_cancels(self) -> None:
        if (after := self._cancels_read_to) is None:
            return
        end = await self._log.end(streams.RUNS)
        async for entry in self._log.read_all(streams.RUNS, subjects.cancel("*"), after):
            if isinstance(request := entry.decode(), CancelRequested):
                self._cancel(request)
        self._cancels_read_to = max(end, self._cancels_read_to or 0)

    def _cancel(self, request: CancelRequested) -> None:
        for loop in self._at_work():
            if loop.engine and request.run_id in loop.engine.runs:
                loop.tell(
                    lambda engine, now: engine.cancel(request.run_id, request.trigger_id, now)
                )

    def _at_work(self) -> list[LaneLoop]:
        return [loop for loop in self._loops.values() if loop.resting_since is None]

    def _fed_by(self, queue: str) -> Iterator[LaneLoop]:
        if subjects.queue_kind(queue) != "webhook":
            self._around.with_own_triggers.add(subjects.queue_owner(queue))
        return map(self._loop, self._service.catalog.current.active_lanes(queue))

    def _loop(self, lane: Lane) -> LaneLoop:
        if lane not in self._loops:
            self._loops[lane] = LaneLoop(lane, self._around)
        return self._loops[lane]
