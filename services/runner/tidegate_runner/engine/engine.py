"""Works one lane of any flow. It is told what has happened, and `decide` gives the next orders.

A flow without `concurrency` is the plainest case: one strand at a time, in a worker of its own.
`queues` chooses the next trigger, `admission` gives it a run, `interruptions` cuts cycles off,
`consequences` judges their ends, and `recorder` makes the events.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tidegate.model.catalog import Catalog
from tidegate.model.ledger import Ledger
from tidegate_runner.engine.admission import Admission
from tidegate_runner.engine.consequences import Consequences, Report
from tidegate_runner.engine.interruptions import SETTLING_SECONDS, Interruptions
from tidegate_runner.engine.moments import NEVER, Moment
from tidegate_runner.engine.orders import Append, Confirm, Edit, Order, Start
from tidegate_runner.engine.queues import Queues
from tidegate_runner.engine.recorder import Recorder
from tidegate_runner.engine.runs import MAX_CYCLES, Cause, Phase, Run, Strand
from tidegate_runner.engine.terms import Terms
from tidegate_runner.protocol import state_key

# Progress without an outcome, as when a held key's triggers are passed over, is stored this late.
_MOVED_SECONDS = 0.25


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
        self.queues = Queues(ledger)
        self.recorder = Recorder(ledger, self.queues, runner)
        self.admission = Admission(self.queues, self.recorder, self._orders, new_id)
        self.runs = self.admission.runs
        self._interruptions = Interruptions(self.runs, self._orders)
        parts = (self.queues, self.recorder, self.admission)
        self._consequences = Consequences(*parts, self.halt, chance)
        self._reports: deque[Report] = deque()
        self.edits: list[Edit] = []
        # These take effect when the append in flight is stored.
        self._starting: list[Run] = []
        self._announcing: list[tuple[Strand, int]] = []
        self._started_last = False
        # A lane that was kept for its gathering has no run to end, and still needs its new owner.
        self._confirm_at = now.clock if ledger.head.owner and not ledger.runs else NEVER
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
            if self.recorder.ledger.head.owner or self._starting:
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
            if (current := strand.current) and strand.is_meant_by([trigger_id]):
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
                self.recorder.announce(run, now, at_once=self.admission.announces_first(run))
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
            if self._consequences.take(self._reports[0], now):
                self._reports.popleft()
        if self.edits:
            self._apply_edits(now)
        self._interruptions.watch(now)
        terms = self.terms
        stopped = recorder.state.stop and terms.catalog.stop(terms.flow, recorder.state)
        self.queues.active = not (stopped or terms.switch.off_because)
        for window in self.queues.windows.values():
            if window.blocked:
                window.wake(now)
            if window.progress.moved:
                recorder.soon(now.clock + _MOVED_SECONDS)
        if outlook.may_start:
            admission.admit(now)
            while self.queues.ripen(now):
                admission.admit(now)
            if outlook.contended:
                admission.queue_unread(now)
        admission.close_if_idle(now, contended=outlook.contended or not outlook.may_start)
        # A strand may have waited long for its run's start since it was admitted.
        if admission.unsent and not recorder.is_behind(now):
            self._send(now)
        if not recorder.in_flight and (append := self._next_append(now)):
            self._orders.append(append)
        if outlook.may_start and not self.waits_for_a_worker:
            free = admission.in_progress < terms.limit and bool(self.runs or terms.shared)
            self._orders += self.queues.orders(self._wanted(outlook), now, free=free)
        if outlook.may_start and recorder.ledger.alarms:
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
            # One that is overdue waits for a read, or for the flow to be active.
            if window.gathering and (due := window.gathering.due or 0) > now.time.timestamp():
                wait = min(wait, due - now.time.timestamp())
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

    def _apply_edits(self, now: Moment) -> None:
        """A state is changed only between its key's cycles, so its strand is halted for that."""
        for edit in list(self.edits):
            strands = [
                strand
                for strand in self._interruptions.strands()
                if any(
                    state_key(strand.run.state_by, one.trigger) == edit.key
                    for one in strand.taken[strand.ended :]
                )
            ]
            for strand in strands:
                self._interruptions.halt(strand, now)
            if not strands:
                self.edits.remove(edit)
                self.recorder.save(edit.key, edit.state, edit)

    def _wanted(self, outlook: Outlook) -> int:
        """Returns how many triggers to have at hand. Without a run, one is enough."""
        if not self.runs:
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
            careful = admission.announces_first(run)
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
                self._consequences.skip_over_limit(going[0], now)
            elif going:
                self._orders.append(Start(run, going))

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
            # A takeover believes a batch's start only if its key's earlier outcomes are stored.
            is_clear = recorder.due == NEVER or not self.terms.definition.batch
            self._announcing = [(s, 0) for run in self._starting for s in run.strands if is_clear]
            self._started_last = True
            return recorder.start(self._starting)
        return recorder.snapshot() if recorder.ledger.needs_snapshot else None

    def _progress(self, now: Moment) -> Append:
        runs = self.recorder.take_runs()
        for run in runs:
            self._announcing += ((strand, strand.ended) for strand in run.strands)
            if run.is_over:
                self._consequences.finish(run, now)
        if self._confirm_at == NEVER:
            self.recorder.change(revision=self.terms.catalog.revision)
        self._started_last = False
        return self.recorder.progress(runs, now)
