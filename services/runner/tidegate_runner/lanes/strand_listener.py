"""Follows one strand in its worker: answers what it asks, and reports how its cycles end."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from tidegate.steps.command_step import describe_exit
from tidegate.store.objects import Gone, Objects
from tidegate.store.troubles import persist
from tidegate_runner import protocol
from tidegate_runner.engine import orders
from tidegate_runner.engine.consequences import Report
from tidegate_runner.engine.runs import Cause, Strand
from tidegate_runner.engine.window import Taken
from tidegate_runner.lanes.responder import Responder
from tidegate_runner.lanes.run_log import RunLog
from tidegate_runner.lanes.surroundings import Surroundings
from tidegate_runner.pool.pool import Claim
from tidegate_runner.pool.worker_process import Died, WorkerProcess
from tidegate_runner.protocol import (
    ChildAnswered,
    ChildAsked,
    Done,
    Ended,
    FromStrand,
    Job,
    Payload,
    PayloadWanted,
    Printed,
    Responded,
)

_SIGNAL_LAG_SECONDS = 0.2


class Loan(NamedTuple):
    """Holds a run's worker, and all else that its strands share."""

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
    __slots__ = ("_around", "_asked", "_callbacks", "_ended", "_last", "_number", "_strand", "loan")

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

    @property
    def _current(self) -> Taken:
        return self._strand.taken[min(self._ended, len(self._strand.taken) - 1)]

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
            case Printed():
                self.loan.output.add(message, self._current.seq)
                self._callbacks.printed(self.loan.output)
            case Responded():
                trigger = self._current.trigger
                self._callbacks.spawn(self.loan.responder.respond(trigger, message.response))
            case PayloadWanted() | ChildAsked():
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
        self._ended, self._last = self._ended + 1, ended
        self._callbacks.report(Report(self._strand, ended, trouble=trouble))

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
        began = last.finished_at if last else datetime.now(UTC) - self._age()
        error = f"the step's process {describe_exit(death.code)}"
        ended = Ended(self._number, began, datetime.now(UTC), error=error)
        trouble, crashed = self._around.trouble_since(loan.since), False
        # Among others, a cycle is at fault only if it would not stop. Else it runs again.
        had_it = not loan.job.shared or (death.alone and (strand.cause or not loan.claim.shared))
        if not (trouble or had_it or self._number in death.stubborn):
            trouble, crashed = Cause.WORKER_DIED, death.unexplained
            why = "was killed for another cycle that would not stop" if death.stubborn else "died"
            loan.output.add_own(
                f"This cycle was cut off, because its worker {why}", self._current.seq
            )
            self._callbacks.printed(loan.output)
        return self._finish(Report(strand, ended, True, trouble, crashed))

    def _age(self) -> timedelta:
        return timedelta(seconds=max(time.monotonic() - (self._strand.began or 0), 0))

    async def _answer(self, question: PayloadWanted | ChildAsked) -> None:
        if isinstance(question, ChildAsked):
            result = await self._around.children.start(question.wanted)
            return self.loan.worker.send(ChildAnswered(self._number, result))
        read, body = partial(Objects(self._around.log).get, question.name), None
        with contextlib.suppress(Gone):
            body = await persist("read a large body", read, holds_triggers=True)
        return self.loan.worker.send(Payload(self._number, body))
