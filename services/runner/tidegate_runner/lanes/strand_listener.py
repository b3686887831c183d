"""Follows one strand in its worker: answers what it asks, and reports how its cycles end."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.model.events import Emitted, EventsStaged, Journal
from tidegate.model.subjects import Lane
from tidegate.steps.command_step import describe_exit
from tidegate.store.objects import Gone, Objects
from tidegate.store.troubles import persist
from tidegate_runner import protocol
from tidegate_runner.engine import orders
from tidegate_runner.engine.consequences import Report
from tidegate_runner.engine.key import Taken
from tidegate_runner.engine.runs import Cause, Strand
from tidegate_runner.lanes.responder import Responder
from tidegate_runner.lanes.run_log import RunLog
from tidegate_runner.lanes.surroundings import Surroundings
from tidegate_runner.pool.pool import Claim
from tidegate_runner.pool.worker_process import Died, WorkerProcess
from tidegate_runner.protocol import (
    Answer,
    ChildAnswered,
    ChildAsked,
    CopyWanted,
    Done,
    Ended,
    FromStrand,
    Job,
    JournalWanted,
    Noted,
    Payload,
    PayloadWanted,
    Printed,
    Question,
    Recalled,
    Responded,
    Staged,
    StageWanted,
)

_SIGNAL_LAG_SECONDS = 0.2


class Loan(NamedTuple):
    """Holds a run's worker, and all else that its strands share."""

    lane: Lane
    worker: WorkerProcess
    claim: Claim
    job: Job
    output: RunLog
    responder: Responder
    since: float


class Callbacks(NamedTuple):
    report: Callable[[Report], None]
    printed: Callable[[RunLog], None]
    spawn: Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]


class StrandListener:
    def __init__(
        self, number: int, strand: Strand, loan: Loan, around: Surroundings, callbacks: Callbacks
    ) -> None:
        self.loan = loan
        self._number = number
        self._strand = strand
        self._around = around
        self._callbacks = callbacks
        # The engine may hear of a cycle's end a little later, so they are counted here too.
        self._ended = 0
        self._last: Ended | None = None
        self._asked: asyncio.Task[None] | None = None
        # The cycle in progress has added this to its trigger's journal.
        self._noted: Journal = {}

    @property
    def _current(self) -> Taken:
        return self._strand.taken[min(self._ended, len(self._strand.taken) - 1)]

    @property
    def _whose_journal(self) -> tuple[Lane, str, int]:
        key, seq, _ = self._current
        return self.loan.lane, self._strand.run.manner.queue, key.journal_of(seq)

    def _settle_journal(self, *, failed: bool) -> bool:
        """Returns whether the cycle leaves a journal for its next attempt."""
        noted, self._noted = self._noted, {}
        if noted and failed:
            self._around.journals.keep(*self._whose_journal, noted)
        elif noted:
            self._around.journals.drop(*self._whose_journal)
        return bool(noted) and failed

    def carry_out(self, order: orders.Confirm | orders.Halt | orders.Interrupt) -> None:
        worker = self.loan.worker
        match order:
            case orders.Confirm():
                worker.send(protocol.Recorded(self._number, order.cycles))
            case orders.Halt():
                worker.halt(self._number)
            case orders.Interrupt(cause=Cause.LEASE_LOST):
                worker.dismiss()
            case orders.Interrupt() if self.loan.job.shared:
                worker.interrupt(self._number)
            case orders.Interrupt():
                worker.interrupt_only_cycle()

    def hear(self, message: FromStrand) -> None:
        match message:
            case Ended():
                self._cycle_ended(message)
            case Done():
                self._finish(Report(self._strand, over=True))
            case Noted():
                self._noted |= message.entries
                self._around.journals.add(*self._whose_journal, message.entries)
                self._around.journals.heard(self.loan.worker)
            case Printed():
                self.loan.output.add(message, self._current.seq)
                self._callbacks.printed(self.loan.output)
            case Responded():
                trigger = self._current.trigger
                self._callbacks.spawn(self.loan.responder.respond(trigger, message.response))
            case PayloadWanted() | JournalWanted() | CopyWanted() | StageWanted() | ChildAsked():
                self._asked = self._callbacks.spawn(self._answer(message))

    def delayed(self, seconds: float) -> None:
        self._callbacks.report(Report(self._strand, delayed=seconds))

    def _cycle_ended(self, ended: Ended) -> None:
        loan, trouble = self.loan, None
        loan.worker.worked += (ended.finished_at - ended.started_at).total_seconds()
        if ended.error or ended.interrupted:
            ended = replace(ended, error=ended.error and loan.output.error(ended.error))
            trouble = self._around.trouble_since(loan.since)
        if ended.raised:
            self._around.pool.renewals.failed(loan.claim.flow_id)
        if ended.result is not None:
            loan.output.add_result(ended.result.decode(), self._current.seq)
            self._callbacks.printed(loan.output)
        kept = self._settle_journal(failed=bool(ended.error or ended.interrupted))
        self._ended, self._last = self._ended + 1, ended
        self._callbacks.report(Report(self._strand, ended, trouble=trouble, journalled=kept))

    def _finish(self, report: Report) -> None:
        if self._asked:
            self._asked.cancel()
        self._callbacks.report(report)

    def died(self, death: Died) -> None:
        # A service manager signals every process, and may reach the runner a moment later.
        lag = _SIGNAL_LAG_SECONDS if death.code in (-signal.SIGTERM, -signal.SIGHUP) else 0
        asyncio.get_running_loop().call_later(lag, self._report_death, death)

    def _report_death(self, death: Died) -> None:
        strand, loan, last = self._strand, self.loan, self._last
        if self._ended == len(strand.taken) or (last and (last.error or last.interrupted)):
            return self._finish(Report(strand, over=True))
        if death.alone and death.output:
            loan.output.add_last_words(death.output, self._current.seq)
            self._callbacks.printed(loan.output)
        began = last.finished_at if last else wall_clock.now() - self._age()
        error = f"the step's process {describe_exit(death.code)}"
        ended = Ended(self._number, began, wall_clock.now(), error=error)
        trouble, crashed = self._around.trouble_since(loan.since), False
        # Among others, a cycle is at fault only if it would not stop, and else runs again.
        had_it = not loan.job.shared or (death.alone and (strand.cause or not loan.claim.shared))
        if not (trouble or had_it or self._number in death.stubborn):
            trouble, crashed = Cause.WORKER_DIED, death.unexplained
            why = "was killed for another cycle that would not stop" if death.stubborn else "died"
            loan.output.add_own(
                f"This cycle was cut off, because its worker {why}", self._current.seq
            )
            self._callbacks.printed(loan.output)
        kept = self._settle_journal(failed=True)
        return self._finish(Report(strand, ended, True, trouble, crashed, journalled=kept))

    def _age(self) -> timedelta:
        return timedelta(seconds=max(time.monotonic() - (self._strand.began or 0), 0))

    async def _answer(self, question: Question) -> None:
        self.loan.worker.send(await self._answer_to(question))

    async def _answer_to(self, question: Question) -> Answer:
        around, (key, seq, trigger), flow_id = self._around, self._current, self.loan.lane.flow_id
        if isinstance(question, ChildAsked):
            depth = max([trigger.depth, *(one.trigger.depth for one in self._strand.batch)])
            return ChildAnswered(self._number, await around.children.start(question.wanted, depth))
        if isinstance(question, JournalWanted):
            seqs = [*self._strand.inherited, key.journal_of(seq)]
            return Recalled(self._number, await around.journals.load(self.loan.lane, seqs))
        if isinstance(question, StageWanted):
            part = EventsStaged(msgspec.json.decode(question.events, type=list[Emitted]))
            append = partial(around.log.append, subjects.staged(flow_id), part)
            return Staged(
                self._number, await persist("store emitted events", append, holds_triggers=True)
            )
        objects = Objects(around.log)
        try:
            if isinstance(question, PayloadWanted):
                read = partial(objects.get, question.name)
                return Payload(
                    self._number, await persist("read a large body", read, holds_triggers=True)
                )
            name = protocol.paused_object(trigger, flow_id, seq)
            copy = partial(objects.copy, trigger.object or "", name or "")
            await persist("copy a large body for a pause", copy, holds_triggers=True)
        except Gone:
            return Payload(self._number, None)
        return Payload(self._number, b"")
