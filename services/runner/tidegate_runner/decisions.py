"""The rules of a run, as pure functions from what happened to the next event."""

from collections.abc import Sequence
from datetime import datetime
from enum import Enum
from typing import Any, NamedTuple

from msgspec.structs import replace

from tidegate import subjects
from tidegate.events import (
    LaneState,
    Outcome,
    RunEvent,
    RunFinished,
    RunProgressed,
    Stop,
    TriggerEvent,
)
from tidegate.statuses import Status, worst
from tidegate_runner.messages import Ended

MAX_CYCLES = 100


class Cause(Enum):
    """Why Tidegate broke into a run."""

    CANCELLED = "cancelled by an operator"
    OVERTIME = "killed for running past max_runtime"
    SHUTDOWN = "the runner shut down"
    LEASE_LOST = "the runner lost contact with the broker"
    RUNNER_DIED = "the runner died"


class Waiting(NamedTuple):
    seq: int
    trigger: TriggerEvent


class Rules(NamedTuple):
    """How one run's outcomes bear on its lane."""

    activation: int = 0
    # A failed trigger goes back into its queue. Otherwise it ends ERROR.
    stops: bool = True
    # The flow stops after this many failed runs in a row.
    max_errors: int = 1
    # The last run time to store if the run succeeds.
    last_runtime: datetime | None = None


_TIDEGATES_OWN = (Cause.SHUTDOWN, Cause.LEASE_LOST, Cause.RUNNER_DIED)
_SUCCEEDED = (Status.SUCCESS, Status.WARNING)


def outcome(
    waiting: Waiting, ended: Ended, attempt: int, cause: Cause | None, rules: Rules
) -> Outcome | None:
    """None if the cycle does not count: Tidegate's own trouble uses up no attempt."""
    error, failed = ended.error, Status.QUEUED if rules.stops else Status.ERROR
    if not (error or ended.interrupted):
        status = Status.WARNING if ended.warned else Status.SUCCESS
    elif cause is Cause.CANCELLED:
        status, error = Status.CANCELLED, None
    elif cause is Cause.OVERTIME:
        status, error = failed, cause.value
    elif cause is None:
        status, error = failed, error or "was interrupted by a signal"
    else:
        return None
    return replace(
        unrun(waiting, status, ended.started_at),
        finished_at=ended.finished_at,
        attempt=attempt,
        error=error,
    )


def unrun(waiting: Waiting, status: Status, now: datetime, reason: str | None = None) -> Outcome:
    trigger = waiting.trigger
    return Outcome(
        trigger.trigger_id,
        status,
        waiting.seq,
        trigger.received_at,
        trigger.size,
        now,
        now,
        reason=reason,
    )


def past(state: LaneState, queue: str, seq: int) -> LaneState:
    attempts = {q: count for q, count in state.attempts.items() if q != queue}
    cycles = 0 if subjects.queue_kind(queue) == "ticks" else state.tick_cycles
    return replace(state, places=state.places | {queue: seq}, attempts=attempts, tick_cycles=cycles)


def evolve(run: RunEvent, outcomes: Sequence[Outcome], rules: Rules) -> LaneState:
    """The lane after some more cycles. Only a final outcome moves the flow's place."""
    state, queue = run.state, run.queue
    if passed := [o.seq for o in outcomes if o.status.final]:
        state = past(state, queue, passed[-1])
    if not outcomes:
        return state
    last = outcomes[-1]
    if run.tick:
        state = replace(state, tick_cycles=state.tick_cycles + len(outcomes))
    elif rules.last_runtime and last.status in _SUCCEEDED:
        state = replace(state, last_runtime=rules.last_runtime)
    if last.status.final:
        return state
    failed_runs = state.failed_runs + 1
    stop = Stop(rules.activation, run.run_id, last.id, last.error or "")
    state = replace(
        state,
        attempts=state.attempts | {queue: last.attempt},
        failed_runs=failed_runs,
        stop=stop if failed_runs >= rules.max_errors else None,
    )
    return past(state, subjects.tick_queue(run.flow_id), run.tick) if run.tick else state


def progressed(
    last: RunEvent, opened: int, outcomes: list[Outcome], current: int | None, rules: Rules
) -> RunProgressed:
    return RunProgressed(
        **_carried(last),
        state=evolve(last, outcomes, rules),
        opened=opened,
        triggers=outcomes,
        current=current,
    )


def finished(
    last: RunEvent,
    outcomes: list[Outcome],
    reported: int,
    cause: Cause | None,
    rules: Rules,
    now: datetime,
    unfinished: int | None = None,
) -> RunFinished:
    """`unfinished` is the sequence of the trigger whose turn it would have been."""
    statuses = [Status.ERROR if o.error else o.status for o in outcomes]
    if cause or not outcomes:
        statuses.append(Status.ERROR if cause is Cause.OVERTIME else Status.CANCELLED)
    status, state = worst(statuses), evolve(last, outcomes[reported:], rules)
    if unfinished and (cause in _TIDEGATES_OWN or not outcomes):
        state = replace(state, prepaid=last.tick or unfinished)
    elif last.tick and (cause or not unfinished):
        state = past(state, subjects.tick_queue(last.flow_id), last.tick)
    if status in _SUCCEEDED and last.kind == "webhook":
        state = replace(state, failed_runs=0, last_runtime=rules.last_runtime or state.last_runtime)
    return RunFinished(
        **_carried(last),
        state=state,
        status=status,
        finished_at=now,
        triggers=outcomes,
        reported=reported,
        reason=cause.value
        if cause
        else next((o.reason for o in outcomes if status is Status.ERROR_SKIP), None),
    )


def _carried(event: RunEvent) -> dict[str, Any]:
    return {name: getattr(event, name) for name in RunEvent.__struct_fields__ if name != "state"}
