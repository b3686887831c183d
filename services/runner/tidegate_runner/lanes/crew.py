"""Borrows workers for a lane's runs, sends them strands, and stores what those print."""

import asyncio
import itertools
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec
from propcache import cached_property

from tidegate.basics import wall_clock
from tidegate.model.events import LaneState, RunStarted
from tidegate.steps import values
from tidegate.store import topics
from tidegate.store.troubles import Holdup, Trouble, persist
from tidegate_runner import protocol
from tidegate_runner.engine import orders
from tidegate_runner.engine.consequences import Report
from tidegate_runner.engine.engine import Engine
from tidegate_runner.engine.key import Taken
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.runs import Cause, Run, Strand
from tidegate_runner.lanes.responder import Responder
from tidegate_runner.lanes.run_log import RunLog
from tidegate_runner.lanes.strand_listener import Callbacks, Loan, StrandListener
from tidegate_runner.lanes.surroundings import Surroundings
from tidegate_runner.pool.pool import Claim, Request
from tidegate_runner.pool.worker_process import WorkerProcess
from tidegate_runner.protocol import Assignment, Job, Work

Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]

# Most output is stored just before its cycle's outcome. That of a long cycle waits this long.
_OUTPUT_SECONDS = 0.1
_LONG_WAIT = 5.0
_HOLDERS_NAMED = 5
# Lanes of one flow share a worker, so strands are numbered across the runner.
_numbers = itertools.count(1)


class Crew:
    def __init__(
        self,
        around: Surroundings,
        engine: Engine,
        step_soon: Callable[[], None],
        spawn: Spawn,
        now: Callable[[], Moment],
    ) -> None:
        self._around = around
        self._engine = engine
        self._step_soon = step_soon
        self._spawn = spawn
        self._now = now
        self._requests: dict[Run, Request | asyncio.Task[None]] = {}
        self._loans: dict[Run, Loan] = {}
        self._leaving: list[Run] = []
        self._listeners: dict[Strand, StrandListener] = {}
        self._printed: set[RunLog] = set()
        self._writing = asyncio.Lock()
        self._write_due = False
        self._holdup = Holdup()
        # The flow's states were read under this revision of the catalog.
        self._prepared_at = -1

    def carry_out(self, order: orders.Order) -> None:
        match order:
            case orders.Start():
                self._start(order.run, order.strands)
            case orders.Borrow() if order.run.counted:
                self._requests[order.run] = self._spawn(self._borrow_within_plan(order.run))
            case orders.Borrow():
                self._borrow(order.run)
            case orders.GiveBack():
                self._give_back(order.run)
            case orders.Confirm() | orders.Halt() | orders.Interrupt():
                if listener := self._listeners.get(order.strand):
                    listener.carry_out(order)

    def _claim(self, run: Run) -> Claim:
        flow, manner = run.terms.flow, run.manner
        owners = protocol.owners(flow.id, flow.definition)
        depth = run.terms.catalog.depths.get(flow.name, 0)
        shared = manner.shared and not manner.suspects
        return Claim(flow.id, flow.name, owners, depth, shared, manner.alone)

    async def _borrow_within_plan(self, run: Run) -> None:
        plan, zone = run.terms.plan, run.terms.catalog.timezone
        assert plan
        used_up = partial(self._around.quota.used_up, plan, zone)
        if not await persist("start a run", used_up, holds_triggers=True):
            return self._borrow(run)
        del self._requests[run]
        return self._engine.admission.over_limit(run, self._now())

    def _borrow(self, run: Run) -> None:
        request = self._requests[run] = self._around.pool.ask(self._claim(run))
        if request.lent.done():
            self._lent(run, request)
        else:
            request.lent.add_done_callback(lambda _: self._lent(run, request))

    def _lent(self, run: Run, request: Request) -> None:
        if self._requests.pop(run, None) is None:
            return
        self._holdup.set(None)
        around, lane = self._around, self._engine.recorder.ledger.lane
        self._engine.admission.lent(run, self._now())
        job = _job(run, self._engine.recorder.state, around)
        output = RunLog(around.log, lane, run.id, around.masks.covering(run.terms.catalog.secrets))
        worker, responder = request.lent.result(), Responder(around.log)
        self._loans[run] = Loan(
            lane, worker, request.claim, job, output, responder, time.monotonic()
        )
        self._step_soon()

    def _give_back(self, run: Run) -> None:
        request = self._requests.pop(run, None)
        if isinstance(request, asyncio.Task):
            request.cancel()
        elif request and not request.lent.cancel():
            self._around.pool.give_back(request.lent.result())
        if request:
            self._holdup.set(None)
        if loan := self._loans.get(run):
            self._around.pool.give_back(loan.worker)
            # Its last outcomes are still to be stored, and their senders to be answered.
            if run.outcomes:
                self._leaving.append(run)
            else:
                del self._loans[run]

    def check_worker(self, now: Moment) -> None:
        """Closes the run that is filling if its worker must get no more."""
        run = self._engine.admission.filling
        # A worker that the flow has to itself matters only between two strands.
        loan = self._loans.get(run) if run and (run.manner.shared or not run.strands) else None
        if loan and not self._around.pool.suits(loan.worker, loan.claim):
            self._engine.admission.close(now, cut_short=True)

    def report_long_wait(self) -> None:
        """Says who holds the workers, if the lane has waited long and its flow has none."""
        waits = (one.since for one in self._requests.values() if isinstance(one, Request))
        holders, lane = self._around.pool.holders(), self._engine.recorder.ledger.lane
        if time.monotonic() - min(waits, default=float("inf")) < _LONG_WAIT:
            return
        if holders and lane.flow not in holders:
            named = ", ".join(f"{flow} ({n})" for flow, n in holders.most_common(_HOLDERS_NAMED))
            advice = "cancel runs that hang, give slow flows `concurrency`, or raise --workers"
            cause = f"the workers are held by {named}"
            self._holdup.set(Trouble("cannot get a worker", cause, advice, True, lane.subject))

    def _start(self, run: Run, strands: list[Strand]) -> None:
        loan, assignments = self._loans[run], []
        if not loan.worker.is_usable:
            for strand in strands:
                self._report(Report(strand, over=True, trouble=Cause.WORKER_DIED))
            return
        for strand in strands:
            number = next(_numbers)
            listener = StrandListener(number, strand, loan, self._around, self._callbacks)
            self._listeners[strand] = loan.worker.strands[number] = listener
            taken = strand.taken if strand.halted_at is None else strand.taken[:1]
            assignments.append(_assignment(number, strand, taken, self._states_of(run, taken)))
        loan.worker.send(Work(loan.job, assignments))

    def _states_of(self, run: Run, taken: list[Taken]) -> dict[str, bytes]:
        states, unfolded = self._around.states, self._engine.recorder.cargo.unfolded
        flow_id, by = run.terms.flow.id, run.state_by
        if not (unfolded or flow_id in states.flows):
            return {}
        return {
            key: unfolded[key].states[key] if key in unfolded else states.file.get(flow_id, key)
            for key in {protocol.state_key(by, one.trigger) for one in taken}
        }

    @cached_property
    def _callbacks(self) -> Callbacks:
        return Callbacks(self._report, self._note_output, self._around.service.spawn)

    def _report(self, report: Report) -> None:
        if report.over:
            self._listeners.pop(report.strand, None)
        self._engine.report(report)
        self._step_soon()

    def _note_output(self, output: RunLog) -> None:
        self._printed.add(output)
        if not self._write_due:
            self._write_due = True
            self._around.service.spawn(self._write_later())

    async def _write_later(self) -> None:
        await asyncio.sleep(_OUTPUT_SECONDS)
        self._write_due = False
        await self._write_output()

    async def _write_output(self) -> None:
        async with self._writing:
            printed, self._printed = self._printed, set()
            await asyncio.gather(*(output.write() for output in printed))

    async def before(self, append: orders.Append) -> None:
        first, revision = append.events[0], self._engine.terms.catalog.revision
        if type(first) is RunStarted and self._prepared_at != revision:
            await self._around.states.prepare(first.flow_id, saves_state=first.state.saves_state)
            self._prepared_at = revision
        # The output is stored first, so that a final status never shows without its whole log.
        if (self._printed or self._writing.locked()) and type(append.events[0]) is not RunStarted:
            await self._write_output()
        await self._around.journals.all_kept(append.events[0].lane)

    async def after(self, append: orders.Append) -> None:
        owed = [(self._loans.get(one.run), one) for one in append.judged]
        for run in self._leaving:
            del self._loans[run]
        self._leaving.clear()
        for loan, (_, trigger, outcome, step) in owed:
            if loan and trigger.reply_to:
                await loan.responder.settle(trigger, outcome, step)
        if append.saved:
            await self._around.states.catch_up(append.events[0].flow_id)
            self._engine.recorder.cargo.folded(append)

    async def abandon(self) -> None:
        """Returns once no cycle of the lane is in progress any more."""
        self._step_soon = lambda: None
        workers: set[WorkerProcess] = {one.loan.worker for one in self._listeners.values()}
        for worker in workers:
            worker.dismiss()
        while self._listeners:
            await asyncio.sleep(0.01)
        for run in {*self._requests, *self._loans} - set(self._leaving):
            self._give_back(run)


def _assignment(
    number: int, strand: Strand, taken: list[Taken], states: dict[str, bytes]
) -> Assignment:
    attempts, again = [1] * len(taken), []
    for place, (key, seq, _) in enumerate(taken):
        if key.failure and key.failure.seq == seq:
            attempts[place] += key.failure.attempts
            again.append(place)
    if strand.batch and strand.inherited:
        again = [0]
    others = [one.trigger for one in strand.batch[1:]]
    return Assignment(number, [one.trigger for one in taken], attempts, again, states, others)


def _job(run: Run, state: LaneState, around: Surroundings) -> Job:
    terms, trigger = run.terms, run.trigger
    catalog, flow = terms.catalog, terms.flow
    stored = catalog.last_runtime(flow, state)
    picked = values.pick(catalog.variables, flow.definition, around.masks.secrets)
    return Job(
        run_id=run.id,
        flow_id=flow.id,
        name=flow.name,
        definition=msgspec.json.encode(flow.definition),
        values=picked,
        actual_runtime=run.actual_runtime,
        last_runtime=trigger.last_runtime if trigger and trigger.kind == "backfill" else stored,
        shared=run.manner.shared,
        zone=catalog.timezone,
        topics=frozenset(catalog.topics),
        largest_event=topics.largest(around.log),
        secrets=values.secrets_in(picked),
        state_by=run.state_by,
        clock_origin=wall_clock.origin(),
    )
