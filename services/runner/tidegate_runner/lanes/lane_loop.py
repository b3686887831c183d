"""Connects one lane's engine to the log and the workers, while no one else has the lane."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from tidegate.basics import wall_clock
from tidegate.basics.ids import new_id
from tidegate.model import subjects
from tidegate.model.ledger import Head
from tidegate.model.subjects import Lane
from tidegate.store import lanes, signals
from tidegate.store.errors import Conflict, Unavailable
from tidegate.store.signals import LaneFailed, Wake
from tidegate.store.troubles import RETRY_PAUSE, persist
from tidegate_runner.engine import orders
from tidegate_runner.engine.engine import Engine, Outlook
from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.lanes import ownership, run_metrics, step_spans, throttle
from tidegate_runner.lanes.crew import Crew
from tidegate_runner.lanes.reader import Reader
from tidegate_runner.lanes.surroundings import Surroundings

# A long wait is split up, as the wall clock can be set and a machine can sleep.
_LONGEST_REST = 60.0


def now() -> Moment:
    return Moment(wall_clock.now(), time.monotonic())


class LaneLoop:
    def __init__(self, lane: Lane, around: Surroundings) -> None:
        self.lane = lane
        self.engine: Engine | None = None
        # This other runner had the lane when it was last read.
        self.owner: str | None = None
        # The lane has had nothing to do since then, or is at work if this is None.
        self.resting_since: float | None = 0
        self._around = around
        self._loop = asyncio.get_running_loop()
        self._woken: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        # Each has a future that says whether it was stored, or another runner has the lane.
        self._edits: dict[orders.Edit, asyncio.Future[bool]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = NEVER
        self._loading = self._poked = self._stepping = self._contested = False

    def wake(self, queue: str) -> None:
        self._woken.add(queue)
        if not (self.engine and self.engine.waits_for_a_worker):
            self.poke()

    def poke(self) -> None:
        """Has the lane looked at. Another runner may have worked it while it was at rest."""
        self._poked = True
        if self._loading:
            return
        if self.engine and (self.resting_since is None or self._is_safe_to_trust(self.engine)):
            self.step_soon()
        else:
            self._loading, self.resting_since = True, None
            self._around.service.spawn(self._load())

    def _is_safe_to_trust(self, engine: Engine) -> bool:
        """If the lane only has places, an outdated view finds more work, and its append fails."""
        head = engine.recorder.ledger.head
        return not (self._contested or head.base is not None or head.state.stop)

    @property
    def can_go(self) -> bool:
        """Tells whether nothing would be lost by forgetting the lane until its next signal."""
        windows = self.engine.queues.windows.values() if self.engine else ()
        remembers = (
            self.owner or self._timer or self._edits or any(window.keys for window in windows)
        )
        return self.resting_since is not None and not remembers

    @property
    def has_runs(self) -> bool:
        return self.engine is not None and bool(self.engine.runs or self.engine.recorder.in_flight)

    async def edit(self, edit: orders.Edit, patience: float) -> bool:
        """Returns whether it was stored. If not, it never will be."""
        stored = self._edits[edit] = self._loop.create_future()
        if self.engine:
            self.engine.edits.append(edit)
        self.poke()
        try:
            while not (await asyncio.wait([stored], timeout=patience))[0]:
                if self.engine is None or edit in self.engine.edits:
                    return False
            return bool(stored.result())
        finally:
            del self._edits[edit]
            if self.engine and edit in self.engine.edits:
                self.engine.edits.remove(edit)

    def _settle_edits(self, edits: Iterable[orders.Edit], *, stored: bool) -> None:
        for edit in edits:
            if (future := self._edits.get(edit)) and not future.done():
                future.set_result(stored)

    def report_long_wait(self) -> None:
        if self.engine:
            self._crew.report_long_wait()

    def tell(self, act: Callable[[Engine, Moment], None]) -> None:
        if self.engine and not self._loading:
            act(self.engine, now())
            self.step_soon()

    async def _load(self) -> None:
        while self._poked and not self._around.service.stopping.is_set():
            self._poked = False
            await persist("start a run", self._catch_up, holds_triggers=True)
            if self.engine:
                break
        self._loading = False
        if self.engine:
            self.step_soon()
        else:
            self.resting_since = time.monotonic()

    async def _catch_up(self) -> None:
        around = self._around
        await around.presence.leased.wait()
        async with around.reading:
            head = await lanes.head(around.log, self.lane)
        if self.engine and head.seq == self.engine.recorder.ledger.head.seq:
            return
        self._contested, self.engine, self.owner = self._contested or bool(self.engine), None, None
        owner = head.owner
        if owner and owner != around.presence.id and not await around.presence.is_gone(owner):
            self.owner, woken, self._woken = owner, list(self._woken), set()
            self._settle_edits(self._edits, stored=False)
            if woken:
                await signals.send(around.log, subjects.wake(owner), Wake(woken))
        else:
            self.engine = await self._new_engine(head)
            self.engine.edits = [edit for edit, stored in self._edits.items() if not stored.done()]

    async def _new_engine(self, head: Head) -> Engine:
        around = self._around
        ledger = await lanes.ledger(around.log, self.lane, head)
        if ledger.head.owner != head.owner:
            raise Unavailable("another runner has just taken the lane")
        catalog = await around.catalog.at_least(ledger.head.state.revision)
        engine = Engine(ledger, catalog, around.presence.id, now(), new_id, random.random)
        self._reader = Reader(around, engine, now)
        self._crew = Crew(around, engine, self.step_soon, self._spawn, now)
        await ownership.take_over(around, engine, self._reader, now)
        self._reader.wake_own()
        return engine

    def step_soon(self) -> None:
        self.resting_since = None
        if not self._stepping:
            self._stepping = True
            self._loop.call_soon(self._around.service.guarded, self._step)

    def _step(self) -> None:
        self._stepping, around, moment = False, self._around, now()
        if (engine := self.engine) is None or self._loading:
            return
        self._reader.follow_catalog()
        while self._woken:
            engine.queues.wake(self._woken.pop(), moment)
        self._crew.check_worker(moment)
        for order in engine.decide(moment, Outlook(around.may_start, around.pool.is_contended)):
            self._carry_out(engine, order)
        if engine.is_at_rest and not self._stepping:
            self.resting_since = moment.clock
            engine.queues.unload()
        self._set_timer(
            moment.clock, min(engine.wait(moment), NEVER if around.may_start else RETRY_PAUSE)
        )

    def _set_timer(self, clock: float, wait: float) -> None:
        # A timer that is too early does no harm, and keeping it saves setting one at each step.
        at = clock + min(wait, _LONGEST_REST) if wait < NEVER else NEVER
        if at < self._timer_at or (at == NEVER and self.resting_since is not None):
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = None, at
            if at < NEVER:
                self._timer = self._loop.call_later(max(at - clock, 0) + 0.001, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, NEVER
        self.poke()

    def _carry_out(self, engine: Engine, order: orders.Order) -> None:
        match order:
            case orders.Append():
                self._spawn(self._append(engine, order))
            case orders.Read() | orders.Fetch():
                read = partial(self._reader.carry_out, order)
                self._spawn(persist("start a run", read, holds_triggers=True))
            case orders.AskPermit():
                self._spawn(self._ask_permit(engine, order))
            case orders.Raise():
                self._spawn(self._raise(engine, order))
            case _:
                self._crew.carry_out(order)

    def _spawn(self, job: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._around.service.spawn(job)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: "asyncio.Task[None]") -> None:
        if task in self._tasks:
            self._tasks.discard(task)
            self.step_soon()

    async def _append(self, engine: Engine, append: orders.Append) -> None:
        around, before = self._around, engine.recorder.ledger.head
        await self._crew.before(append)
        try:
            seq = await ownership.append(around.log, around.quota, before.seq, append)
        except Conflict:
            return await self._give_up()
        if seq is None:
            return engine.refused(now())
        engine.stored(seq, now())
        self._settle_edits(append.edits, stored=True)
        await self._crew.after(append)
        run_metrics.note(append.events)
        for run, trigger, outcome, _ in append.judged:
            assert run.started
            step_spans.emit(run.started, trigger, outcome)
        state = append.events[-1].state
        if state.held > before.state.held or (state.stop and state.stop != before.state.stop):
            await signals.send(around.log, subjects.FAILED, LaneFailed(self.lane))
        return None

    async def _give_up(self) -> None:
        """Another append has come between. No cycle may go on beside the new owner."""
        self.engine, self._loading, self._contested = None, True, True
        tasks, self._tasks = self._tasks - {asyncio.current_task()}, set()
        for task in tasks:
            task.cancel()
        await self._crew.abandon()
        self._loading = False
        self.poke()

    async def _ask_permit(self, engine: Engine, order: orders.AskPermit) -> None:
        log, flow, (seq, trigger) = self._around.log, engine.terms.flow, order.waiting

        async def ask() -> float | None:
            needed = await throttle.needs_permit(log, flow, trigger)
            return await throttle.take_permit(log, flow) if needed else None

        later = await persist("start a run", ask, holds_triggers=True)
        engine.admission.permitted(seq, later and later - wall_clock.seconds(), now())

    async def _raise(self, engine: Engine, order: orders.Raise) -> None:
        start = partial(self._around.alarms.start, self.lane, order.alarms)
        engine.recorder.raised(order, await persist("start on_failure", start), now())
