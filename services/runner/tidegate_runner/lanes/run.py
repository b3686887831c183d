"""Carries out one run: hands its triggers to a worker and records what comes back."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from tidegate.model import subjects
from tidegate.model.events import Event, Outcome, RunEvent, RunStarted, TriggerParked
from tidegate.project.secrets import Mask
from tidegate.steps.command_step import describe_exit
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.store.errors import Unavailable
from tidegate.store.lanes import Head
from tidegate.store.log import Log
from tidegate.store.objects import Gone, Objects
from tidegate.store.troubles import persist
from tidegate_runner.lanes import decisions, ownership, step_spans
from tidegate_runner.lanes.decisions import Cause, Rules, Waiting
from tidegate_runner.lanes.responder import Responder
from tidegate_runner.lanes.run_log import RunLog
from tidegate_runner.pool.worker_process import Died, Mark, WorkerProcess
from tidegate_runner.protocol import (
    Ended,
    Halt,
    Job,
    Payload,
    PayloadWanted,
    PermitGiven,
    PermitWanted,
    Printed,
    Ready,
    Recorded,
    Responded,
    ToRunner,
)

# Cycles that end within this time share an append. It is well under the 100 ms after which a
# worker pauses until its outcomes are recorded.
_SHARING_SECONDS = 0.025
ROLLBACK_SECONDS = 2.0
_SIGNAL_LAG_SECONDS = 0.2


class Surroundings(NamedTuple):
    # This gives a cause if the runner itself is shutting down or has lost its lease.
    trouble: Callable[[], Cause | None]
    start_child: Callable[[ChildWanted], Awaitable[ChildResult]]
    take_permit: Callable[[], Awaitable[float | None]]
    mask: Mask


class Run:
    def __init__(
        self,
        log: Log,
        started: RunStarted,
        job: Job,
        waiting: list[Waiting],
        worker: WorkerProcess,
        rules: Rules,
        surroundings: Surroundings,
    ) -> None:
        self.id = started.run_id
        self.began = time.monotonic()
        self._log = log
        self._started = started
        self._last: RunEvent = started
        self._job = job
        self._waiting = waiting
        self._worker = worker
        self._rules = rules
        self._trouble, self._start_child, self._take_permit, mask = surroundings
        self._responder = Responder(log)
        self._output = RunLog(log, started.lane, self.id, mask)
        self._outcomes: list[Outcome] = []
        self._reported = 0
        self._cycle_began = started.started_at
        self._cause: Cause | None = None
        self._pending: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        self._halted = self._sent = self._over = self._cycle_failed = False

    def halt(self) -> None:
        """Lets the cycle in progress end, and leaves the rest to the next run."""
        if self._sent and not (self._halted or self._over):
            self._worker.send(Halt())
        self._halted = True

    def yield_worker(self) -> None:
        """Halts, unless that would leave the run without a single cycle."""
        if self._outcomes:
            self.halt()

    def interrupt(self, cause: Cause) -> None:
        """Breaks into the step, gives rollback a moment, then kills the worker and its children."""
        if self._cause or self._over:
            return
        self._cause = cause
        self.halt()
        self._worker.interrupt()
        self._after(0 if cause is Cause.LEASE_LOST else ROLLBACK_SECONDS, self._worker.kill)

    async def heed_cancel(self) -> None:
        request = None
        # An outage can be ignored here, because the sweep asks again and reports it.
        with contextlib.suppress(Unavailable):
            request = await ownership.cancel_request(self._log, self.id)

        def is_meant() -> bool:
            current = self._current.trigger.trigger_id if self._current else None
            return request is not None and request.trigger_id in (None, current)

        async def cancel() -> None:
            if is_meant():
                self.interrupt(Cause.CANCELLED)

        if is_meant():
            self._once_halted(cancel)

    def heed_discards(self, revision: int) -> None:
        """Halts and records the catalog's revision, which confirms a discard to the gateway."""
        self._once_halted(lambda: self._record(revision))

    def _once_halted(self, act: Callable[[], Awaitable[None]]) -> None:
        """Halts, and acts once the last cycle is known. One may have begun just before the halt."""
        self.halt()
        self._after(_SHARING_SECONDS, lambda: self._worker.post(Mark(self.id, act)))

    async def execute(self, head: Head) -> Head:
        """`head` holds the run's RunStarted. Raises Conflict if another runner takes the lane."""
        self._head, self._opened = head, head.seq
        try:
            self._begin()
            await self._follow()
        finally:
            for pending in self._pending:
                pending.cancel()
            # The worker is killed before RunFinished, so that this run cannot overlap the next.
            if self._cause or not self._over:
                self._worker.kill()
        if ended := self._outcomes:
            self._worker.worked = (ended[-1].finished_at - ended[0].started_at).total_seconds()
        await self._output.write()
        now, left = datetime.now(UTC), self._waiting[len(self._outcomes) :]
        unfinished = left[0].seq if left else None
        finished = decisions.finished(
            self._last,
            self._outcomes,
            self._reported,
            self._cause,
            self._rules,
            now,
            unfinished,
            halted=self._halted,
        )
        head = await ownership.append(self._log, self._head, finished, *self._parking())
        await self._responder.settle()
        return head

    def _parking(self) -> list[tuple[str, Event, None]]:
        """A failure ends its run, so only the last trigger can be parked."""
        if not (self._outcomes and (outcome := self._outcomes[-1]).parked):
            return []
        run, trigger = self._last, self._waiting[len(self._outcomes) - 1].trigger
        parked = TriggerParked(run.flow, run.flow_id, run.queue, outcome, trigger.as_received())
        return [(f"{subjects.parked(run.flow_id)}.{outcome.id}", parked, None)]

    def _begin(self) -> None:
        self._cause = self._cause or self._trouble()
        if self._cause or self._halted or not self._worker.alive:
            self._over = True
            return
        limit = self._job.max_runtime
        self._after(limit, lambda: self.interrupt(Cause.OVERTIME))
        # A long backlog of healthy cycles must not add up to max_runtime.
        self._job.start_by = time.monotonic() + limit / 2
        self._worker.send(self._job)
        self._sent = True

    def _after(self, seconds: float, act: Callable[[], None]) -> None:
        self._pending.append(asyncio.get_running_loop().call_later(seconds, act))

    async def _follow(self) -> None:
        due: float | None = None
        while not self._over:
            timeout = None if due is None else max(due - time.monotonic(), 0)
            for message in await self._worker.receive(timeout):
                await self._take(message)
            if due is None:
                if self._output.unwritten or len(self._outcomes) > self._reported:
                    due = time.monotonic() + _SHARING_SECONDS
            elif time.monotonic() >= due and not self._over:
                await self._record()
                due = None

    async def _take(self, message: ToRunner | Died | Mark) -> None:
        match message:
            case _ if self._over:
                pass
            case Ended():
                self._count(message)
            case Printed():
                self._output.add(message, self._waiting[len(self._outcomes)].seq)
            case Ready():
                self._over = True
            case PayloadWanted():
                await self._record()
                await self._send_body(message.name)
            case ChildWanted():
                self._pending.append(asyncio.create_task(self._run_child(message)))
            case PermitWanted():
                self._pending.append(asyncio.create_task(self._give_permit()))
            case Responded():
                trigger = self._waiting[len(self._outcomes)].trigger
                await self._responder.respond(trigger, message.response)
            case Mark() if message.run_id == self.id:
                await message.act()
            case Died():
                await self._died(message)

    @property
    def _current(self) -> Waiting | None:
        count = len(self._outcomes)
        return None if self._cycle_failed or count == len(self._waiting) else self._waiting[count]

    def _count(self, ended: Ended) -> None:
        index = len(self._outcomes)
        if ended.error or ended.interrupted:
            self._cycle_failed = True
            self._cause = self._cause or self._trouble()
            ended = replace(ended, error=ended.error and self._output.error(ended.error))
        waiting = self._waiting[index]
        before = decisions.failure_of(self._last.state, self._last.queue, waiting.seq)
        if outcome := decisions.outcome(waiting, ended, before, self._cause, self._rules):
            self._outcomes.append(outcome)
            step_spans.emit(self._started, waiting.trigger, outcome)
            self._responder.note(waiting.trigger, outcome, ended.step)
        self._cycle_began = ended.finished_at

    async def _died(self, died: Died) -> None:
        self._over = True
        if died.code in (-signal.SIGTERM, -signal.SIGHUP):
            # A service manager signals every process, and may reach the runner a moment later.
            await asyncio.sleep(_SIGNAL_LAG_SECONDS)
        if current := self._current:
            self._output.add_last_words(died.output, current.seq)
            error = f"the step's process {describe_exit(died.code)}"
            self._count(Ended(self._cycle_began, datetime.now(UTC), error=error))

    async def _record(self, revision: int = 0) -> None:
        # The output is stored first, so that a final status never shows without its whole log.
        await self._output.write()
        # A failure is left to RunFinished, which follows at once.
        fresh = self._outcomes[self._reported :]
        if (fresh or revision) and not self._cycle_failed:
            current = self._current
            event = decisions.progressed(
                self._last, self._opened, fresh, current.seq if current else None, self._rules
            )
            if revision:
                event = replace(event, state=replace(event.state, revision=revision))
            self._head = await ownership.append(self._log, self._head, event)
            self._last, self._reported = event, self._reported + len(fresh)
            self._worker.send(Recorded(self._reported))
            await self._responder.settle()

    async def _give_permit(self) -> None:
        with contextlib.suppress(Unavailable):
            if await self._take_permit() is None:
                return self._worker.send(PermitGiven())
        return self.halt()

    async def _run_child(self, wanted: ChildWanted) -> None:
        self._worker.send(await self._start_child(wanted))

    async def _send_body(self, name: str) -> None:
        async def read() -> bytes | None:
            return None if self._halted else await Objects(self._log).get(name)

        try:
            if (body := await persist("read a large body", read, holds_triggers=True)) is not None:
                self._worker.send(Payload(body))
        except Gone:
            self._worker.send(Payload(None))
