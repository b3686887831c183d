"""Holds the rules of a run, as pure functions from what happened to the next event."""

from collections.abc import Sequence
from datetime import datetime
from enum import Enum
from functools import partial
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from tidegate.basics.statuses import Status, worst
from tidegate.model import outcomes, subjects
from tidegate.model.events import (
    Alarm,
    Failure,
    LaneState,
    Outcome,
    RunEvent,
    RunFinished,
    RunProgressed,
    Stop,
    TriggerEvent,
)
from tidegate.project.definitions import Retry
from tidegate_runner.lanes import retries
from tidegate_runner.protocol import Ended

MAX_CYCLES = 100


class Cause(Enum):
    """A cause says why Tidegate broke into a run."""

    CANCELLED = "cancelled by an operator"
    OVERTIME = "killed for running past max_runtime"
    SHUTDOWN = "the runner shut down"
    LEASE_LOST = "the runner lost contact with the broker"
    RUNNER_DIED = "the runner died"


class Waiting(NamedTuple):
    seq: int
    trigger: TriggerEvent


class Rules(NamedTuple):
    """The rules say how one run's outcomes change its lane."""

    activation: int = 0
    # With no retry left, a failed trigger goes back and stops the flow, is parked, or just ends.
    on_error: Literal["stop", "park", "end"] = "stop"
    # The flow stops after this many failed runs in a row.
    max_errors: int = 1
    # This is stored as the flow's last run time if the run succeeds.
    last_runtime: datetime | None = None
    retry: Retry | None = None
    alarms: bool = False
    chance: float = 0


MAX_PENDING_ALARMS = 20
# More step times could take RunFinished over an event's 1 MiB. RunProgressed has them already.
_MAX_STEP_TIMES = 20_000
FILTERED = "it does not match `when`"
_RUNNER_TROUBLE = (Cause.SHUTDOWN, Cause.LEASE_LOST, Cause.RUNNER_DIED)
SUCCEEDED = (Status.SUCCESS, Status.WARNING)


def failure_of(state: LaneState, queue: str, seq: int) -> Failure:
    failure = state.failures.get(queue)
    return failure if failure and failure.seq == seq else Failure(seq, 0)


def outcome(
    waiting: Waiting, ended: Ended, before: Failure, cause: Cause | None, rules: Rules
) -> Outcome | None:
    """Returns None if Tidegate's own trouble ended the cycle, since that uses up no attempt."""
    more: dict[str, Any] = {"attempt": before.attempts + 1, "steps": ended.steps}
    if ended.filtered:
        status, more["reason"] = Status.SKIPPED, FILTERED
    elif not (ended.error or ended.interrupted):
        status = Status.WARNING if ended.warned else Status.SUCCESS
    elif cause is Cause.CANCELLED:
        status = Status.CANCELLED
    elif cause in _RUNNER_TROUBLE:
        return None
    else:
        more["error"] = cause.value if cause else ended.error or "was interrupted by a signal"
        if rules.retry and not ended.permanent:
            now = ended.finished_at
            since = min(before.since or now, now)
            next_try = partial(retries.next_try, rules.retry, before.retries, since, now)
            more["retry_at"] = next_try(rules.chance, ended.least_wait)
            if not more["retry_at"] and next_try(rules.chance):
                more["error"] += "; that wait would end after the retry's `for`"
        goes_back = more.get("retry_at") or rules.on_error == "stop"
        status = Status.QUEUED if goes_back else Status.ERROR
        more["parked"] = not goes_back and rules.on_error == "park"
    return outcomes.of(*waiting, status, ended.started_at, ended.finished_at, **more)


def past(state: LaneState, queue: str, seq: int) -> LaneState:
    failures = {q: failure for q, failure in state.failures.items() if q != queue}
    cycles = 0 if subjects.queue_kind(queue) == "ticks" else state.tick_cycles
    return replace(state, places=state.places | {queue: seq}, failures=failures, tick_cycles=cycles)


def evolve(run: RunEvent, ended: Sequence[Outcome], rules: Rules) -> LaneState:
    """Gives the lane's state after these cycles. Only a final outcome moves the flow's place."""
    state = run.state
    if passed := [o.seq for o in ended if o.status.final]:
        state = past(state, run.queue, passed[-1])
    if run.tick:
        state = replace(state, tick_cycles=state.tick_cycles + len(passed))
    elif ended and rules.last_runtime and ended[-1].status in SUCCEEDED:
        state = replace(state, last_runtime=rules.last_runtime)
    return _failed(run, state, ended[-1], rules) if ended and ended[-1].error else state


def _failed(run: RunEvent, state: LaneState, last: Outcome, rules: Rules) -> LaneState:
    failure, error = Failure(last.seq, last.attempt), last.error or ""
    if last.retry_at:
        before = failure_of(state, run.queue, last.seq)
        # A first failure in the future was timed by a wrong clock.
        since = min(before.since or last.finished_at, last.finished_at)
        failure = Failure(
            last.seq, last.attempt, last.retry_at, before.retries + 1, since, rules.activation
        )
        return replace(
            state, failures=state.failures | {run.queue: failure}, prepaid=run.tick or last.seq
        )
    stops = not last.status.final and state.failed_runs + 1 >= rules.max_errors
    if not last.status.final:
        state = replace(
            state,
            failures=state.failures | {run.queue: failure},
            failed_runs=state.failed_runs + 1,
            stop=Stop(rules.activation, run.run_id, last.id, error) if stops else None,
        )
        state = past(state, subjects.tick_queue(run.flow_id), run.tick) if run.tick else state
    if rules.alarms and (stops or last.status.final):
        alarms = [*state.alarms, Alarm(run.run_id, last.id, error, stops)]
        state = replace(state, alarms=alarms[:MAX_PENDING_ALARMS])
    return state


def progressed(
    last: RunEvent, opened: int, ended: list[Outcome], current: int | None, rules: Rules
) -> RunProgressed:
    state = evolve(last, ended, rules)
    return RunProgressed(
        **_carried(last), state=state, opened=opened, triggers=ended, current=current
    )


def finished(
    last: RunEvent,
    ended: list[Outcome],
    reported: int,
    cause: Cause | None,
    rules: Rules,
    now: datetime,
    unfinished: int | None = None,
    *,
    halted: bool = False,
) -> RunFinished:
    """`unfinished` is the sequence of the first trigger that the run left without an outcome."""
    # An attempt that will be retried does not count as failed yet.
    retry_at = ended[-1].retry_at if ended else None
    statuses = [
        (Status.WARNING if o.retry_at else Status.ERROR) if o.error else o.status for o in ended
    ]
    if cause or not ended:
        statuses.append(Status.ERROR if cause is Cause.OVERTIME else Status.CANCELLED)
    status, state = worst(statuses), evolve(last, ended[reported:], rules)
    # A tick keeps its remaining cycles if its run was only halted, for example by the throttle.
    went_well = not (cause or any(o.error for o in ended))
    goes_on = bool(last.tick and unfinished and halted and went_well)
    if goes_on or (unfinished and (cause in _RUNNER_TROUBLE or not ended)):
        state = replace(state, prepaid=last.tick or unfinished)
    elif last.tick and not retry_at:
        state = past(state, subjects.tick_queue(last.flow_id), last.tick)
    if status in SUCCEEDED and last.kind == "webhook" and not (retry_at or goes_on):
        state = replace(state, failed_runs=0, last_runtime=rules.last_runtime or state.last_runtime)
    reason = ended[-1].reason if status is Status.ERROR_SKIP else None
    if retry_at:
        reason = f"to be retried at {retry_at.isoformat(timespec='seconds')}"
    if sum(len(o.steps) for o in ended) > _MAX_STEP_TIMES:
        ended = [replace(o, steps=[]) for o in ended[:reported]] + ended[reported:]
    return RunFinished(
        **_carried(last),
        state=state,
        status=status,
        finished_at=now,
        triggers=ended,
        reported=reported,
        reason=cause.value if cause else reason,
    )


def _carried(event: RunEvent) -> dict[str, Any]:
    return {name: getattr(event, name) for name in RunEvent.__struct_fields__ if name != "state"}
