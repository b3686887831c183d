"""Works one lane of any flow. It is told what has happened, and `decide` gives the next orders.

A flow without `concurrency` is the plainest case: one strand at a time, in a worker of its own.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tidegate.basics.statuses import Status
from tidegate.model import keys, outcomes
from tidegate.model.catalog import Catalog
from tidegate.model.events import Alarm, Outcome, Stop
from tidegate.model.ledger import Ledger
from tidegate_runner.engine import verdicts
from tidegate_runner.engine.admission import Admission
from tidegate_runner.engine.interruptions import SETTLING_SECONDS, Interruptions
from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.engine.orders import Append, Confirm, Order, Start
from tidegate_runner.engine.queues import Queues
from tidegate_runner.engine.recorder import Recorder
from tidegate_runner.engine.runs import MAX_CYCLES, Cause, Phase, Run, Strand
from tidegate_runner.engine.terms import Terms
from tidegate_runner.engine.verdicts import SUCCEEDED
from tidegate_runner.engine.window import Taken
from tidegate_runner.protocol import Ended

OVER_LIMIT = "the plan's monthly runs are used up"
# Progress without an outcome, as when a held key's triggers are passed over, is stored this late.
_MOVED_SECONDS = 0.25


class Report(NamedTuple):
    """Says what has become of a strand: its cycle has ended, or it is over, or both."""

    strand: Strand
    ended: Ended | None = None
    over: bool = False
    # This was wrong with the runner or the worker, and excuses a failure.
    trouble: Cause | None = None
    # A process died during the cycle, which may have been the cycle's doing.
    crashed: bool = False
    # Another cycle has kept this one from running for so many seconds.
    delayed: float = 0


class Outlook(NamedTuple):
    """Says how the runner as a whole is doing."""

    may_start: bool = True
    # Other lanes wait for a worker.
    contended: bool = False


class Engine:
    def __init__(
        self,
        ledger: Ledger,
        catalog: Catalog,
        runner: str,
        now: Moment,
        new_id: Callable[[], str],
        chance: Callable[[], float],
    ) -> None:
        self._orders: list[Order] = []
        self._chance = chance
        self.queues = Queues(ledger)
        self.recorder = Recorder(ledger, self.queues, runner)
        self.admission = Admission(self.queues, self.recorder, self._orders, new_id)
        self.runs = self.admission.runs
        self._interruptions = Interruptions(self.runs, self._orders)
        self._reports: deque[Report] = deque()
        # These take effect when the append in flight is stored.
        self._starting: list[Run] = []
        self._announcing: list[tuple[Strand, int]] = []
        self._started_last = False
        self._confirm_at = NEVER
        self.terms = Terms(catalog, ledger.lane)
        self.queues.follow(self.terms, now)
        self.admission.follow(self.terms)

    # What happens

    def follow(self, catalog: Catalog, now: Moment) -> None:
        before, terms = self.terms, Terms(catalog, self.recorder.ledger.lane)
        self.terms = terms
        self.admission.follow(terms)
        if (terms.binding, terms.requests) != (before.binding, before.requests):
            self.queues.follow(terms, now)
        if terms.binding != before.binding:
            self.halt(now)
            # The gateway takes a discard as confirmed once the log has this revision.
            if self.recorder.ledger.runs or self._starting:
                self._confirm_at = now.clock + SETTLING_SECONDS

    def halt(self, now: Moment) -> None:
        """Lets the cycles in progress end, and leaves all else to later runs."""
        self.admission.close(now, cut_short=True)
        for run in list(self.admission.unsent):
            if run.phase is Phase.LENT and run not in self._starting:
                self.admission.forget(run, now)
        for strand in self._interruptions.strands():
            self._interruptions.halt(strand, now)

    def yield_workers(self, now: Moment) -> None:
        """Halts the runs that have had a cycle, so that they queue for a worker again."""
        for run in self.runs.values():
            for strand in run.strands if run.outcomes else ():
                self._interruptions.halt(strand, now)
        if self.admission.filling and self.admission.filling.outcomes:
            self.admission.close(now, cut_short=True)

    def cut_off(self, cause: Cause, now: Moment) -> None:
        """Ends every cycle in progress, to run again later."""
        self.halt(now)
        for strand in self._interruptions.strands():
            self._interruptions.doom(strand, cause, None, now)

    def cancel(self, run_id: str, trigger_id: str | None, now: Moment) -> None:
        run = self.runs.get(run_id)
        if run and trigger_id is None and run is self.admission.filling:
            self.admission.close(now)
        for strand in run.strands if run else ():
            if (current := strand.current) and trigger_id in (None, current.trigger.trigger_id):
                aim = current.seq if trigger_id else None
                self._interruptions.doom(strand, Cause.CANCELLED, aim, now)

    def report(self, report: Report) -> None:
        self._reports.append(report)

    def stored(self, seq: int, now: Moment) -> None:
        self.recorder.stored(seq)
        for opened, run in enumerate(self._starting, seq + 1 - len(self._starting)):
            run.phase, run.opened = Phase.OPEN, opened
        for strand, ended in self._announcing:
            strand.announced = True
            if ended and strand.current and strand in strand.run.strands:
                self._orders.append(Confirm(strand, ended))
        for run in self._starting:
            # Cycles may have joined the run while its start was being stored.
            if not all(strand.announced for strand in run.strands):
                self.recorder.announce(run, now, at_once=self.admission.careful > 0)
        self._starting, self._announcing = [], []

    def refused(self, now: Moment) -> None:
        """Another runner has just used up the plan's runs."""
        (run,), self.recorder.in_flight = self._starting, None
        self._starting, self._announcing = [], []
        self.admission.over_limit(run, now)

    # What follows from it

    def decide(self, now: Moment, outlook: Outlook) -> list[Order]:
        admission, recorder = self.admission, self.recorder
        while self._reports and not recorder.is_full:
            self._take(self._reports.popleft(), now)
        self._interruptions.watch(now)
        terms = self.terms
        stopped = recorder.state.stop and terms.catalog.stop(terms.flow, recorder.state)
        self.queues.active = not (stopped or terms.switch.off_because)
        for window in self.queues.windows.values():
            if window.blocked:
                window.wake(now)
            if window.moved:
                recorder.soon(now.clock + _MOVED_SECONDS)
        if outlook.may_start:
            admission.admit(now)
        admission.close_if_idle(now, contended=outlook.contended or not outlook.may_start)
        if admission.unsent:
            self._send(now)
        if not recorder.in_flight and (append := self._next_append(now)):
            self._orders.append(append)
        if outlook.may_start:
            free = admission.in_progress < terms.limit and bool(self.runs or terms.shared)
            self._orders += self.queues.orders(self._wanted(outlook), free=free)
            if recorder.ledger.alarms:
                self._orders += recorder.to_raise(now)
        orders = self._orders.copy()
        self._orders.clear()
        return orders

    def wait(self, now: Moment) -> float:
        """Returns the seconds after which to decide again, even if nothing has happened."""
        if self._reports and not self.recorder.is_full:
            return 0
        confirm = NEVER if self.recorder.in_flight else self._confirm_at
        soonest = min(self.recorder.wakes_at(now), self.admission.wakes_at(now), confirm)
        wait = min(soonest, self._interruptions.wakes_at) - now.clock
        for window in self.queues.windows.values():
            if window.blocked and (retry := window.wakes_at):
                wait = min(wait, retry - now.time.timestamp())
        return wait

    @property
    def waits_for_a_worker(self) -> bool:
        filling = self.admission.filling
        return len(self.runs) == 1 and filling is not None and filling.phase is Phase.WANTED

    @property
    def is_at_rest(self) -> bool:
        recorder = self.recorder
        busy = self.runs or recorder.in_flight or recorder.is_raising or self.queues.is_reading
        return not busy and recorder.due == self._confirm_at == NEVER

    def _wanted(self, outlook: Outlook) -> int:
        """Returns how many triggers to have at hand. A lane that waits for a worker wants none."""
        if not self.runs or self.waits_for_a_worker:
            return 0
        if self.terms.shared:
            return max(self.terms.limit // 2, MAX_CYCLES)
        if not outlook.contended:
            return MAX_CYCLES
        filling = self.admission.filling
        return filling.room if filling and not (filling.strands or filling.outcomes) else 0

    def _send(self, now: Moment) -> None:
        admission = self.admission
        for run, strands in list(admission.unsent.items()):
            if run.phase is not Phase.OPEN:
                continue
            careful = admission.careful > 0
            going = [strand for strand in strands if strand.announced or not careful]
            admission.unsent[run] = strands[len(going) :]
            if len(going) == len(strands):
                del admission.unsent[run]
            for strand in list(going):
                self._interruptions.sent(strand, now)
                if strand.doom and strand.doom[0].is_ours:
                    strand.cause = strand.doom[0]
                    going.remove(strand)
                    self.report(Report(strand, over=True, trouble=strand.cause))
            admission.careful = max(admission.careful - len(going), 0)
            if going and run.over_limit:
                self._skip_over_limit(going[0], now)
            elif going:
                self._orders.append(Start(run, going))

    def _skip_over_limit(self, strand: Strand, now: Moment) -> None:
        (taken,), at = strand.taken, now.time
        outcome = outcomes.of(*taken[1:], Status.ERROR_SKIP, at, at, reason=OVER_LIMIT)
        self._apply(strand, taken, outcome, "", now)
        self.admission.release(strand, now)

    def _next_append(self, now: Moment) -> Append | None:
        recorder = self.recorder
        if now.clock >= self._confirm_at:
            self._confirm_at = NEVER
            recorder.announce_all()
        starting = [run for run in self.admission.unsent if run.phase is Phase.LENT]
        # Starts and progress take turns, so that neither can starve the other.
        first = self._started_last or self.admission.careful or not starting
        if recorder.is_due(now) and first:
            return self._progress(now)
        if starting:
            self._starting = starting[:1] if any(r.terms.plan for r in starting) else starting
            self._announcing = [(s, 0) for run in self._starting for s in run.strands]
            self._started_last = True
            return recorder.start(self._starting)
        return recorder.snapshot() if recorder.ledger.needs_snapshot else None

    def _progress(self, now: Moment) -> Append:
        runs = self.recorder.take_runs()
        for run in runs:
            self._announcing += ((strand, strand.ended) for strand in run.strands)
            if run.is_over:
                self._finish(run, now)
        if self._confirm_at == NEVER:
            self.recorder.change(revision=self.terms.catalog.revision)
        self._started_last = False
        return self.recorder.progress(runs, now)

    def _take(self, report: Report, now: Moment) -> None:
        strand, ended, over, trouble, crashed, delayed = report
        run, current = strand.run, strand.current
        if delayed and strand.began is not None:
            strand.began += delayed
        if strand.cause is Cause.OVERTIME and trouble is Cause.WORKER_DIED:
            # It never got to hear of its interruption, so the time may have been another's.
            strand.cause = None
        if current and ended:
            cause = None
            if ended.error or ended.interrupted:
                cause = strand.cause or trouble
                strand.failed, run.cause = True, run.cause or cause
            if outcome := verdicts.outcome(current, ended, cause, run.terms, self._chance()):
                self._apply(strand, current, outcome, ended.step, now)
            elif crashed and cause:
                current.key.window.fail(current.key, verdicts.crashed(current.key, cause))
            if strand.failed and run is self.admission.filling:
                # A trigger has at most one cycle in a run, and this one may soon be tried again.
                self.admission.close(now, cut_short=True)
        if over:
            if strand.ended < len(strand.taken):
                run.cause = run.cause or trouble
                if not run.outcomes or (run.cause and run.cause.is_ours):
                    tick = run.started and run.started.tick
                    self.recorder.change(prepaid=tick or strand.taken[strand.ended].seq)
            self.admission.release(strand, now)

    def _apply(
        self, strand: Strand, taken: Taken, outcome: Outcome, step: str, now: Moment
    ) -> None:
        (key, seq, trigger), run, recorder = taken, strand.run, self.recorder
        strand.ended, strand.began = strand.ended + 1, now.clock
        recorder.note(run, trigger, outcome, step, now)
        if recorder.state.prepaid == seq:
            recorder.change(prepaid=None)
        if outcome.status.final:
            key.window.finish(key)
            if run.tick:
                recorder.change(tick_cycles=recorder.state.tick_cycles + 1)
            elif trigger.sets_last_runtime and outcome.status in SUCCEEDED:
                recorder.change(last_runtime=run.actual_runtime)
        else:
            # The run may be older than the request to retry that this attempt has answered.
            revision = max(run.terms.catalog.revision, (self.terms.requests or {}).get(seq, 0))
            key.window.fail(key, verdicts.failure(key.failure, outcome, revision))
        if outcome.error and not outcome.retry_at:
            stops = self._stops(run, taken, outcome, now)
            if run.terms.definition.on_failure and (stops or outcome.held or outcome.status.final):
                recorder.alarm(Alarm(run.id, outcome.id, outcome.error, stops))

    def _stops(self, run: Run, taken: Taken, failed: Outcome, now: Moment) -> bool:
        """Stops the lane if this trigger, which has failed for good, calls for it."""
        state, terms = self.recorder.state, run.terms
        if failed.status.final or terms.catalog.stop(terms.flow, state):
            return False
        if failed.held:
            stops = len(taken.key.window.held) + 1 >= keys.MAX_HELD
        else:
            # A stop that an activation has ended starts the count afresh.
            count = (0 if state.stop else state.failed_runs) + (not run.failed)
            self.recorder.change(failed_runs=count, stop=None)
            run.failed, stops = True, count >= (terms.definition.max_errors if run.tick else 1)
        if stops:
            stop = Stop(terms.switch.activation, run.id, failed.id, failed.error or "", failed.held)
            self.recorder.change(stop=stop)
            self.recorder.soon(now.clock)
        if stops or run.failed:
            self.halt(now)
        return stops

    def _finish(self, run: Run, now: Moment) -> None:
        self.admission.forget(run, now)
        recorder, fed, went_well = self.recorder, self.queues.fed, run.status in SUCCEEDED
        retried = any(outcome.retry_at for outcome in run.outcomes)
        if run.tick:
            ended = run.failed or run.cause is Cause.CANCELLED or self.admission.tick_room <= 0
            left = fed and run.cut_short and (fed.top() or self.queues.is_undecided(fed))
            if (left or (fed and fed.wakes_at)) and not ended:
                recorder.change(prepaid=run.tick.last)
                return
            self.admission.pass_tick(run.tick, now)
            if went_well and run.trigger.sets_last_runtime:
                recorder.change(last_runtime=run.actual_runtime)
        delivered = went_well and not retried and run.started and run.started.kind == "webhook"
        if delivered and self.queues.active and (recorder.state.failed_runs or recorder.state.stop):
            recorder.change(failed_runs=0, stop=None)
