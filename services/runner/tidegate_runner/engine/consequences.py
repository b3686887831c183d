"""Works out what the end of a cycle or of a run means for its key, its tick and its flow."""

from collections.abc import Callable
from typing import NamedTuple

from tidegate.basics.statuses import SUCCEEDED, Status
from tidegate.model import keys, outcomes
from tidegate.model.events import Alarm, Failure, Outcome, Stop, TriggerParked
from tidegate.project.definitions import DELIVERIES
from tidegate_runner.engine import pauses, verdicts
from tidegate_runner.engine.admission import Admission
from tidegate_runner.engine.key import Key, Taken
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.queues import Queues
from tidegate_runner.engine.recorder import Recorder
from tidegate_runner.engine.runs import Cause, Run, Strand
from tidegate_runner.protocol import Ended, state_key

OVER_LIMIT = "the plan's monthly runs are used up"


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
    # The cycle has left a journal for the trigger's next attempt.
    journalled: bool = False


class Consequences:
    def __init__(
        self,
        queues: Queues,
        recorder: Recorder,
        admission: Admission,
        halt: Callable[[Moment], None],
        chance: Callable[[], float],
    ) -> None:
        self._queues = queues
        self._recorder = recorder
        self._admission = admission
        self._halt = halt
        self._chance = chance

    def take(self, report: Report, now: Moment) -> bool:
        """Returns False if the recorder is full, and the same report has to be taken again."""
        strand, ended, over, trouble, crashed, delayed, journalled = report
        run, current = strand.run, strand.current
        if delayed and strand.began is not None:
            strand.began += delayed
        if strand.cause is Cause.OVERTIME and trouble is Cause.WORKER_DIED:
            # It never got to hear of its interruption, so the time may have been another's.
            strand.cause = None
        if current and ended:
            cause = (strand.cause or trouble) if ended.error or ended.interrupted else None
            outcome = strand.verdict or verdicts.outcome(
                current, ended, cause, run.terms, self._chance()
            )
            if outcome and strand.batch and not self._note_batch(strand, outcome, ended, now):
                return False
            if ended.error or ended.interrupted:
                strand.failed, run.cause = True, run.cause or cause
            if outcome:
                if not strand.batch:
                    self._note(strand, current, outcome, ended.step, now)
                self._apply(strand, current, outcome, now)
                if ended.state is not None:
                    self._recorder.save(state_key(run.state_by, current.trigger), ended.state)
                if ended.emission:
                    self._recorder.cargo.emit(ended.emission, run.terms.catalog.revision)
                if ended.pause:
                    self._recorder.cargo.keep(pauses.paused(run, current, outcome, ended.pause))
            elif crashed and cause:
                _fail(strand, current.key, verdicts.crashed(current.key, cause))
            elif journalled or current.key.window.gathering:
                _fail(strand, current.key, verdicts.cut_off(current.key))
            if strand.failed and run is self._admission.filling:
                # A trigger has at most one cycle in a run, and this one may soon be tried again.
                self._admission.close(now, cut_short=True)
        if over:
            if strand.ended < len(strand.taken):
                run.cause = run.cause or trouble
                if not run.outcomes or (run.cause and run.cause.is_ours):
                    tick = run.started and run.started.tick
                    self._recorder.change(prepaid=tick or strand.taken[strand.ended].seq)
            self._admission.release(strand, now)
        return True

    def _note(self, strand: Strand, taken: Taken, outcome: Outcome, step: str, now: Moment) -> None:
        self._recorder.note(strand.run, taken.trigger, outcome, step, now)
        if outcome.parked:
            flow, queue = strand.run.terms.flow, strand.run.manner.queue
            facts = (flow.name, flow.id, queue, outcome, taken.trigger.as_received())
            self._recorder.cargo.keep(TriggerParked(*facts, batch=strand.parked))
        if outcome.status.final or outcome.pause:
            taken.key.window.finish(taken.key, taken.seq)

    def _note_batch(self, strand: Strand, outcome: Outcome, ended: Ended, now: Moment) -> bool:
        """Only a batch that is parked can take several appends, as each member needs a copy."""
        key, left_out = strand.taken[0].key, set(ended.left_out)
        if strand.verdict is None:
            # The alarm goes with the first part, in case the runner dies before the last.
            self._sound(strand.run, strand.taken[0], outcome, now)
            strand.parked = verdicts.parked_batch(strand, left_out) if outcome.parked else None
        strand.verdict = outcome
        for place, member in enumerate(strand.batch[strand.noted :], strand.noted):
            if outcome.parked and self._recorder.is_full:
                return False
            own = verdicts.of_member(member, outcome, left_out=place in left_out)
            self._note(strand, Taken(key, *member), own, ended.step, now)
            strand.noted += 1
        return True

    def _apply(self, strand: Strand, taken: Taken, outcome: Outcome, now: Moment) -> None:
        (key, seq, trigger), run, recorder = taken, strand.run, self._recorder
        strand.ended, strand.began = strand.ended + 1, now.clock
        if recorder.state.prepaid == seq:
            recorder.change(prepaid=None)
        if outcome.status.final or outcome.pause:
            if run.tick:
                recorder.change(tick_cycles=recorder.state.tick_cycles + 1)
            elif trigger.sets_last_runtime and (outcome.status in SUCCEEDED or outcome.pause):
                recorder.change(last_runtime=run.actual_runtime)
        else:
            # The run may be older than the request to retry that this attempt has answered.
            asked = (self._admission.terms.requests or {}).get(seq, 0)
            revision = max(run.terms.catalog.revision, asked)
            _fail(strand, key, verdicts.failure(key.failure, outcome, revision))
        if not strand.batch:
            self._sound(run, taken, outcome, now)

    def _sound(self, run: Run, taken: Taken, outcome: Outcome, now: Moment) -> None:
        """Stops the lane and raises the alarm, as far as a failure for good calls for that."""
        if outcome.error and not outcome.retry_at:
            stops = self._stops(run, taken, outcome, now)
            if run.terms.definition.on_failure and (stops or outcome.held or outcome.status.final):
                depth = taken.trigger.depth
                self._recorder.alarm(Alarm(run.id, outcome.id, outcome.error, stops, depth))

    def _stops(self, run: Run, taken: Taken, failed: Outcome, now: Moment) -> bool:
        """Stops the lane if this trigger, which has failed for good, calls for it."""
        state, terms = self._recorder.state, run.terms
        if failed.status.final or terms.catalog.stop(terms.flow, state):
            return False
        if failed.held:
            stops = len(taken.key.window.held) + 1 >= keys.MAX_HELD
        else:
            # A stop that an activation has ended starts the count afresh.
            count = (0 if state.stop else state.failed_runs) + (not run.failed)
            self._recorder.change(failed_runs=count, stop=None)
            run.failed, stops = True, count >= (terms.definition.max_errors if run.tick else 1)
        if stops:
            stop = Stop(terms.switch.activation, run.id, failed.id, failed.error or "", failed.held)
            self._recorder.change(stop=stop)
            self._recorder.soon(now.clock)
        if stops or run.failed:
            self._halt(now)
        return stops

    def finish(self, run: Run, now: Moment) -> None:
        """Call it as the run's RunFinished is made, which also stores the end of its tick."""
        self._admission.forget(run, now)
        recorder, fed, went_well = self._recorder, self._queues.fed, run.status in SUCCEEDED
        retried = any(outcome.retry_at for outcome in run.outcomes)
        if run.tick:
            ended = run.failed or run.cause is Cause.CANCELLED or self._admission.tick_room <= 0
            left = fed and run.cut_short and (fed.top() or self._queues.is_undecided(fed))
            if (left or (fed and fed.wakes_at)) and not ended:
                recorder.change(prepaid=run.tick.last)
                return
            self._admission.pass_tick(run.tick, now)
            if went_well and run.trigger and run.trigger.sets_last_runtime:
                recorder.change(last_runtime=run.actual_runtime)
        delivered = went_well and not retried and run.started and run.started.kind in DELIVERIES
        if (
            delivered
            and self._queues.active
            and (recorder.state.failed_runs or recorder.state.stop)
        ):
            recorder.change(failed_runs=0, stop=None)

    def skip_over_limit(self, strand: Strand, now: Moment) -> None:
        (taken,), at = strand.taken, now.time
        outcome = outcomes.of(*taken[1:], Status.ERROR_SKIP, at, at, reason=OVER_LIMIT)
        self._note(strand, taken, outcome, "", now)
        self._apply(strand, taken, outcome, now)
        self._admission.release(strand, now)


def _fail(strand: Strand, key: Key, failure: Failure) -> None:
    key.window.fail(key, verdicts.of_batch(failure, key.failure, strand))
