"""Works one lane until it has nothing to do or belongs to another runner."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import structlog

from tidegate.basics import ranges
from tidegate.basics.statuses import Status
from tidegate.model import outcomes, subjects
from tidegate.model.catalog import ignores_switch, starts_run
from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import RunFinished, TriggerEvent
from tidegate.model.subjects import Lane
from tidegate.service.life_cycle import Service
from tidegate.steps import values
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.store import lanes, streams
from tidegate.store.errors import Conflict
from tidegate.store.lanes import Head
from tidegate.store.log import Entry
from tidegate.store.waiting import first_waiting, first_within
from tidegate_runner.lanes import decisions, ownership, throttle
from tidegate_runner.lanes.alarms import Alarms
from tidegate_runner.lanes.child_flows import ChildFlows
from tidegate_runner.lanes.decisions import Cause, Rules, Waiting
from tidegate_runner.lanes.quota import Quota
from tidegate_runner.lanes.run import Run, Surroundings
from tidegate_runner.lanes.turn import Turn
from tidegate_runner.masks import Masks
from tidegate_runner.pool.pool import Pool
from tidegate_runner.pool.worker_process import WorkerProcess
from tidegate_runner.presence import Presence

logger = structlog.get_logger()

OVER_LIMIT = "the plan's monthly runs are used up"
# A lane looks again this often while the plan's limit or a full store holds its work up.
_LOOK_AGAIN_SECONDS = 2.0
# A starting runner reads every lane. Unlimited, that would delay heartbeats on the same connection.
_READS_AT_ONCE = 32


class Rest(NamedTuple):
    """A lane is left alone because another runner owns it, or until a time has come."""

    owner: str | None = None
    until: float | None = None


class LaneDriver:
    def __init__(self, service: Service, presence: Presence, pool: Pool, masks: Masks) -> None:
        self.runs: dict[Lane, Run] = {}
        # These flows may have triggers that no webhook sent. For others, that read is saved.
        self.with_own_triggers: set[str] = set()
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)
        self._quota = Quota(service.log)
        self._service = service
        self._log = service.log
        self._presence = presence
        self._pool = pool
        self._alarms = Alarms(service.log, service.catalog)
        self._children = ChildFlows(service.log, service.catalog)
        self._masks = masks

    async def drive(self, lane: Lane, looking: Callable[[], None]) -> Rest:
        """Works the lane. It calls `looking` before it reads again, so earlier wakes can go."""
        head = await self._load(lane)
        while not self._service.stopping.is_set():
            await self._presence.leased.wait()
            try:
                if run := head.open_run:
                    mine = run.runner == self._presence.id
                    if not mine and not await self._presence.is_gone(run.runner):
                        return Rest(owner=run.runner)
                    head = await ownership.close_abandoned(self._log, head, run)
                    logger.warning("run_taken_over", flow=lane.flow, run=run.run_id)
                    continue
                head = await self._alarms.raise_pending(lane, head) if head.state.alarms else head
                waits = [time.time() + _LOOK_AGAIN_SECONDS] if head.state.alarms else []
                for turn in await self._turns(lane, head):
                    if isinstance(result := await self._take(turn), Head):
                        if result is not head:
                            looking()
                        head = result
                        break
                    waits.append(result)
                else:
                    return Rest(until=min(waits, default=None))
            except Conflict:
                head = await self._load(lane)
        return Rest()

    async def _load(self, lane: Lane) -> Head:
        async with self._reading:
            return await lanes.load(self._log, lane)

    async def _turns(self, lane: Lane, head: Head) -> list[Turn]:
        """Gives the next turn of the webhook's queue and of the flow's own queues, oldest first.

        Both are given so that one which has to wait does not hold up the other.
        """
        catalog = await self._service.catalog.at_least(head.state.revision)
        if (flow := catalog.flow_of(lane)) is None:
            return []
        queues = [queue for queue in catalog.queues(flow, lane) if starts_run(flow, queue)]
        if catalog.why_inactive(flow, head.state):
            queues = list(filter(ignores_switch, queues))
        own = [queue for queue in queues if subjects.queue_kind(queue) != "webhook"]
        fed = queues[: len(queues) - len(own)]
        if fed and flow.id not in self.with_own_triggers:
            own = []
        first = partial(first_waiting, self._log, catalog, flow, head.state)
        async with self._reading:
            entries = sorted(filter(None, [await first(group) for group in (fed, own) if group]))
        return [Turn(catalog, flow, lane, head, e.subject, _waiting(e)) for e in entries]

    async def _take(self, turn: Turn) -> Head | float:
        """Returns the new head, a time to try again, or the old head if the turn is outdated."""
        if await self._service.catalog.at_least(turn.first.trigger.revision) is not turn.catalog:
            return turn.head
        first, reason, now = turn.first, turn.outdated, datetime.now(UTC)
        if turn.drains and not reason:
            entry = await first_within(self._log, turn.source, turn.left)
            if entry is None or turn.max_cycles <= 0:
                return await ownership.append(self._log, turn.head, turn.skipped(None, now))
            first = _waiting(entry)
        if reason:
            return await ownership.append(self._log, turn.head, turn.skipped(reason, now))
        if not first.trigger.is_for(turn.flow.id):
            return await ownership.append(self._log, turn.head, turn.passed_over(first))
        if (retry_at := turn.retry_at(first, now)) and retry_at > now:
            return retry_at.timestamp()
        if turn.plan and await self._quota.used_up(turn.plan, turn.catalog.timezone):
            return await self._over_limit(turn)
        # Triggers are read only once a worker is free, so that waiting lanes hold no bodies.
        async with self._pool.lend(turn.flow.id) as worker:
            if self._service.catalog.current is not turn.catalog:
                return turn.head
            try:
                throttled = await throttle.needs_permit(self._log, turn.flow, first.trigger)
                if throttled and (later := await throttle.take_permit(self._log, turn.flow)):
                    return later
                return await self._run(turn, await self._read(turn, first), worker)
            finally:
                self.runs.pop(turn.lane, None)

    async def _over_limit(self, turn: Turn) -> Head | float:
        """Makes a webhook's trigger wait. Any other trigger gets a run that ends ERROR_SKIP."""
        if subjects.queue_kind(turn.queue) == "webhook":
            return time.time() + _LOOK_AGAIN_SECONDS
        now = datetime.now(UTC)
        started = turn.started(self._presence.id, turn.first, now)
        outcome = outcomes.of(*turn.first, Status.ERROR_SKIP, now, now, reason=OVER_LIMIT)
        head = await ownership.append(self._log, turn.head, started)
        finished = decisions.finished(started, [outcome], 0, None, Rules(), now)
        return await ownership.append(self._log, head, finished)

    async def _read(self, turn: Turn, first: Waiting) -> list[Waiting]:
        waiting, after, last = [first], first.seq, turn.head.event
        recent = [o.seq for o in last.triggers] if isinstance(last, RunFinished) else []
        while (room := turn.max_cycles - len(waiting)) > 0:
            # A follower may lag, and a tick that missed waiting deliveries gets no second try.
            read = self._log.read if turn.drains else partial(self._log.prefetch, recent=recent)
            more = await read(streams.TRIGGERS, turn.source, after, room)
            for entry in more:
                event = entry.decode() if ranges.cover(turn.left, entry.seq) else None
                if isinstance(event, Unreadable):
                    # An unreadable event ends the run's list, and is reported at the queue's head.
                    return waiting
                if isinstance(event, TriggerEvent) and event.is_for(turn.flow.id):
                    waiting.append(Waiting(entry.seq, event))
            if not (more and turn.drains):
                break
            after = more[-1].seq
        return waiting

    async def _run(self, turn: Turn, waiting: list[Waiting], worker: WorkerProcess) -> Head:
        newest = await self._service.catalog.at_least(max(w.trigger.revision for w in waiting))
        stale = newest is not turn.catalog or not self._pool.suits(worker, turn.flow.id)
        if stale or self._service.stopping.is_set():
            return turn.head
        started = turn.started(self._presence.id, waiting[0], datetime.now(UTC))
        picked = values.pick(turn.catalog.variables, turn.flow.definition, self._masks.secrets)
        job, around = turn.job(started, waiting, picked), self._surroundings(turn, worker)
        run = Run(self._log, started, job, waiting, worker, turn.rules(job), around)
        self.runs[turn.lane] = run
        if plan := turn.plan:
            head = await self._quota.start(plan, turn.catalog.timezone, turn.head, started)
        else:
            head = await ownership.append(self._log, turn.head, started)
        return await run.execute(head)

    def _surroundings(self, turn: Turn, worker: WorkerProcess) -> Surroundings:
        began = time.monotonic()

        def trouble() -> Cause | None:
            if not self._presence.held_since(began):
                return Cause.LEASE_LOST
            return Cause.SHUTDOWN if self._service.stopping.is_set() else None

        async def start_child(wanted: ChildWanted) -> ChildResult:
            with self._pool.aside(worker) if wanted.wait else contextlib.nullcontext():
                return await self._children.start(wanted)

        take_permit = partial(throttle.take_permit, self._log, turn.flow)
        mask = self._masks.covering(turn.catalog.secrets)
        return Surroundings(trouble, start_child, take_permit, mask)


def _waiting(entry: Entry) -> Waiting:
    return Waiting(entry.seq, entry.expect(TriggerEvent))
