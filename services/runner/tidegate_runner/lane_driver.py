"""Works one lane until it has nothing to do or belongs to another runner."""

import contextlib
import os
import time
from datetime import UTC, datetime

import msgspec
import structlog
from msgspec.structs import replace

from tidegate import broker, lanes, streams, subjects
from tidegate.catalog import Catalog, ignores_switch
from tidegate.events import AppliedFlow, RunStarted, TriggerEvent
from tidegate.ids import new_id
from tidegate.lanes import Head
from tidegate.log import Conflict, Entry
from tidegate.secrets import Mask, Secrets
from tidegate.service import Service
from tidegate.subjects import Lane
from tidegate_runner import ownership, values
from tidegate_runner.children import Children
from tidegate_runner.decisions import MAX_CYCLES, Cause, Rules, Waiting
from tidegate_runner.messages import ChildResult, ChildWanted, Job
from tidegate_runner.pool import Pool
from tidegate_runner.presence import Presence
from tidegate_runner.run import Run
from tidegate_runner.worker_process import WorkerProcess

logger = structlog.get_logger()


class LaneDriver:
    def __init__(self, service: Service, presence: Presence, pool: Pool) -> None:
        self.runs: dict[Lane, Run] = {}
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
                elif after := await self._run_once(lane, head):
                    head = after
                else:
                    break
            except Conflict:
                head = await lanes.load(self._log, lane)
        return None

    async def _run_once(self, lane: Lane, head: Head) -> Head | None:
        """None if nothing waits. The same head if the definitions changed on the way."""
        catalog = self._service.catalog.current
        flow = catalog.flow_of(lane)
        first = await self._first_waiting(catalog, flow, lane, head) if flow else None
        if flow is None or first is None:
            return None
        # Only now, so that lanes that wait for a worker hold no bodies.
        worker = await self._pool.acquire()
        try:
            more = MAX_CYCLES - 1 if subjects.queue_kind(first.subject) == "webhook" else 0
            rest = await self._log.prefetch(streams.TRIGGERS, first.subject, first.seq, more)
            waiting = [Waiting(e.seq, e.expect(TriggerEvent)) for e in (first, *rest)]
            newest = await self._service.catalog.at_least(max(w.trigger.revision for w in waiting))
            if newest is not catalog or not self._pool.is_fresh(worker):
                return head
            if self._service.stopping.is_set():
                return None
            run = self._prepare(catalog, flow, lane, head, first.subject, waiting, worker)
            self.runs[lane] = run
            return await run.execute(head)
        finally:
            self.runs.pop(lane, None)
            self._pool.release(worker)

    async def _first_waiting(
        self, catalog: Catalog, flow: AppliedFlow, lane: Lane, head: Head
    ) -> Entry | None:
        queues = catalog.queues(flow, lane)
        if catalog.why_inactive(flow, head.state):
            queues = list(filter(ignores_switch, queues))
        return await lanes.first_waiting(self._log, flow, head.state, queues)

    def _prepare(
        self,
        catalog: Catalog,
        flow: AppliedFlow,
        lane: Lane,
        head: Head,
        queue: str,
        waiting: list[Waiting],
        worker: WorkerProcess,
    ) -> Run:
        trigger = waiting[0].trigger
        started = RunStarted(
            run_id=new_id(),
            flow=lane.flow,
            flow_id=lane.flow_id,
            lane_number=lane.number,
            runner=self._presence.id,
            kind=trigger.kind,
            queue=queue,
            started_at=datetime.now(UTC),
            state=replace(head.state, stop=catalog.stop(flow, head.state)),
            current=waiting[0].seq,
        )
        job = Job(
            run_id=started.run_id,
            name=flow.name,
            definition=msgspec.json.encode(flow.definition),
            values=values.pick(catalog.variables, flow.definition, self._secrets),
            actual_runtime=trigger.actual_runtime or started.started_at,
            last_runtime=catalog.last_runtime(flow, head.state),
            start_by=0,
            attempt=head.state.attempts.get(queue, 0) + 1,
            triggers=[w.trigger for w in waiting],
        )
        began = time.monotonic()

        def trouble() -> Cause | None:
            if not self._presence.held_since(began):
                return Cause.LEASE_LOST
            return Cause.SHUTDOWN if self._service.stopping.is_set() else None

        async def start_child(wanted: ChildWanted) -> ChildResult:
            with self._pool.aside(worker) if wanted.wait else contextlib.nullcontext():
                return await self._children.start(wanted)

        rules = Rules(
            activation=catalog.switch(flow).activation,
            stops=trigger.kind == "webhook",
            last_runtime=job.actual_runtime if trigger.sets_last_runtime else None,
        )
        mask = self._current_mask(catalog)
        return Run(self._log, started, job, waiting, worker, mask, rules, trouble, start_child)

    def _current_mask(self, catalog: Catalog) -> Mask:
        """Covers every flow's secrets, and keeps values that have since been rotated."""
        known = self._secrets.values(catalog.secrets)
        if not known <= self._mask.values:
            self._mask = Mask(known | self._mask.values)
        return self._mask
