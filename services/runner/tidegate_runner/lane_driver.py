"""Works one lane until it has nothing to do or belongs to another runner."""

import contextlib
import os
import time
from datetime import UTC, datetime

import structlog

from tidegate import broker, lanes, streams, subjects
from tidegate.catalog import Catalog, ignores_switch, starts_run
from tidegate.events import TriggerEvent
from tidegate.lanes import Head
from tidegate.log import Conflict, Entry
from tidegate.secrets import Mask, Secrets
from tidegate.service import Service
from tidegate.statuses import Status
from tidegate.subjects import Lane
from tidegate_runner import decisions, ownership, values
from tidegate_runner.children import Children
from tidegate_runner.decisions import Cause, Rules, Waiting
from tidegate_runner.messages import ChildResult, ChildWanted
from tidegate_runner.pool import Pool
from tidegate_runner.presence import Presence
from tidegate_runner.quota import Quota
from tidegate_runner.run import Run
from tidegate_runner.turn import Turn
from tidegate_runner.worker_process import WorkerProcess

logger = structlog.get_logger()

OVER_LIMIT = "the plan's monthly runs are used up"


class LaneDriver:
    def __init__(self, service: Service, presence: Presence, pool: Pool) -> None:
        self.runs: dict[Lane, Run] = {}
        # Lanes whose deliveries wait for the plan's next month.
        self.held: set[Lane] = set()
        self._quota = Quota(service.log)
        self._service = service
        self._log = service.log
        self._presence = presence
        self._pool = pool
        self._children = Children(service.log, service.catalog)
        self._secrets = Secrets(service.settings.project)
        own = {*broker.passwords(service.settings.nats), os.environ.get("TIDEGATE_ADMIN_TOKEN")}
        self._mask = Mask(frozenset(filter(None, own)))

    async def drive(self, lane: Lane) -> str | None:
        """Gives the runner that has the lane, if another one does."""
        head = await lanes.load(self._log, lane)
        while not self._service.stopping.is_set():
            await self._presence.leased.wait()
            try:
                if run := head.open_run:
                    mine = run.runner == self._presence.id
                    if not mine and not await self._presence.is_gone(run.runner):
                        return run.runner
                    head = await ownership.close_abandoned(self._log, head, run)
                    logger.warning("run_taken_over", flow=lane.flow, run=run.run_id)
                elif after := await self._take_turn(lane, head):
                    head = after
                else:
                    break
            except Conflict:
                head = await lanes.load(self._log, lane)
        return None

    async def _take_turn(self, lane: Lane, head: Head) -> Head | None:
        """None if there is nothing to do. The same head if the definitions changed on the way."""
        turn = await self._next_turn(lane, head)
        if turn is None:
            return None
        if await self._service.catalog.at_least(turn.first.trigger.revision) is not turn.catalog:
            return head
        first, reason = turn.first, turn.outdated
        if turn.drains and not reason:
            entry = await lanes.first_waiting(self._log, turn.flow, head.state, [turn.source])
            if entry and turn.max_cycles > 0:
                first = _waiting(entry)
            else:
                reason = "nothing waited in the webhook's queue"
        if reason:
            return await ownership.append(self._log, head, turn.skipped(reason, datetime.now(UTC)))
        if turn.plan and await self._quota.used_up(turn.plan, turn.catalog.timezone):
            return await self._over_limit(turn)
        # Only now, so that lanes that wait for a worker hold no bodies.
        worker = await self._pool.acquire()
        try:
            return await self._run(turn, first, worker)
        finally:
            self.runs.pop(lane, None)
            self._pool.release(worker)

    async def _next_turn(self, lane: Lane, head: Head) -> Turn | None:
        catalog = self._service.catalog.current
        if (flow := catalog.flow_of(lane)) is None:
            return None
        queues = [queue for queue in catalog.queues(flow, lane) if starts_run(flow, queue)]
        if catalog.why_inactive(flow, head.state):
            queues = list(filter(ignores_switch, queues))
        entry = await lanes.first_waiting(self._log, flow, head.state, queues)
        if entry and lane in self.held and subjects.queue_kind(entry.subject) == "webhook":
            # Deliveries that wait for next month must not hold up the starts behind them.
            entry = await lanes.first_waiting(self._log, flow, head.state, queues[1:]) or entry
        self.held.discard(lane)
        return Turn(catalog, flow, lane, head, entry.subject, _waiting(entry)) if entry else None

    async def _over_limit(self, turn: Turn) -> Head | None:
        """Deliveries wait. Any other start is a run that ends ERROR_SKIP."""
        if turn.first.trigger.kind == "webhook":
            self.held.add(turn.lane)
            others = turn.catalog.queues(turn.flow, turn.lane)[1:]
            behind = await lanes.first_waiting(self._log, turn.flow, turn.head.state, others)
            return turn.head if behind else None
        now = datetime.now(UTC)
        started = turn.started(self._presence.id, turn.first, now)
        outcome = decisions.unrun(turn.first, Status.ERROR_SKIP, now, OVER_LIMIT)
        head = await ownership.append(self._log, turn.head, started)
        finished = decisions.finished(started, [outcome], 0, None, Rules(), now)
        return await ownership.append(self._log, head, finished)

    async def _run(self, turn: Turn, first: Waiting, worker: WorkerProcess) -> Head | None:
        waiting = [first]
        while (room := turn.max_cycles - len(waiting)) > 0:
            # A tick's share is a promise, so it is read from the leader and in full.
            read = self._log.read if turn.drains else self._log.prefetch
            more = await read(streams.TRIGGERS, turn.source, waiting[-1].seq, room)
            waiting += map(_waiting, more)
            if not (more and turn.drains):
                break
        newest = await self._service.catalog.at_least(max(w.trigger.revision for w in waiting))
        if newest is not turn.catalog or not self._pool.is_fresh(worker):
            return turn.head
        if self._service.stopping.is_set():
            return None
        began = time.monotonic()

        def trouble() -> Cause | None:
            if not self._presence.held_since(began):
                return Cause.LEASE_LOST
            return Cause.SHUTDOWN if self._service.stopping.is_set() else None

        async def start_child(wanted: ChildWanted) -> ChildResult:
            with self._pool.aside(worker) if wanted.wait else contextlib.nullcontext():
                return await self._children.start(wanted)

        started = turn.started(self._presence.id, first, datetime.now(UTC))
        picked = values.pick(turn.catalog.variables, turn.flow.definition, self._secrets)
        job, mask = turn.job(started, waiting, picked), self._current_mask(turn.catalog)
        run = self.runs[turn.lane] = Run(
            self._log, started, job, waiting, worker, mask, turn.rules(job), trouble, start_child
        )
        if plan := turn.plan:
            head = await self._quota.start(plan, turn.catalog.timezone, turn.head, started)
        else:
            head = await ownership.append(self._log, turn.head, started)
        return await run.execute(head)

    def _current_mask(self, catalog: Catalog) -> Mask:
        """Covers every flow's secrets, and keeps values that have since been rotated."""
        known = self._secrets.values(catalog.secrets)
        if not known <= self._mask.values:
            self._mask = Mask(known | self._mask.values)
        return self._mask


def _waiting(entry: Entry) -> Waiting:
    return Waiting(entry.seq, entry.expect(TriggerEvent))
