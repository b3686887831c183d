"""The rules of a run, as pure functions from what happened to the next event."""

from collections.abc import Sequence
from datetime import datetime
from enum import Enum
from typing import Any, NamedTuple

from msgspec.structs import replace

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
    # A failed trigger goes back into its queue and stops the flow. Otherwise it ends ERROR.
    stops: bool = True
    # The last run time to store if the run succeeds.
    last_runtime: datetime | None = None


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
    trigger = waiting.trigger
    return Outcome(
        id=trigger.trigger_id,
        status=status,
        seq=waiting.seq,
        received_at=trigger.received_at,
        size=trigger.size,
        started_at=ended.started_at,
        finished_at=ended.finished_at,
        attempt=attempt,
        error=error,
    )


def evolve(run: RunEvent, outcomes: Sequence[Outcome], rules: Rules) -> LaneState:
    """The lane after some more cycles. Only a final outcome moves the flow's place."""
    state, queue = run.state, run.queue
    if passed := [o.seq for o in outcomes if o.status.final]:
        attempts = {q: count for q, count in state.attempts.items() if q != queue}
        state = replace(state, places=state.places | {queue: passed[-1]}, attempts=attempts)
    if outcomes and not (last := outcomes[-1]).status.final:
        stop = Stop(rules.activation, run.run_id, last.id, last.error or "")
        state = replace(state, attempts=state.attempts | {queue: last.attempt}, stop=stop)
    if rules.last_runtime and outcomes and outcomes[-1].status in (Status.SUCCESS, Status.WARNING):
        state = replace(state, last_runtime=rules.last_runtime)
    return state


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
) -> RunFinished:
    statuses = [Status.ERROR if o.error else o.status for o in outcomes]
    if cause or not outcomes:
        statuses.append(Status.ERROR if cause is Cause.OVERTIME else Status.CANCELLED)
    return RunFinished(
        **_carried(last),
        state=evolve(last, outcomes[reported:], rules),
        status=worst(statuses),
        finished_at=now,
        triggers=outcomes,
        reported=reported,
        reason=cause.value if cause else None,
    )


def _carried(event: RunEvent) -> dict[str, Any]:
    return {name: getattr(event, name) for name in RunEvent.__struct_fields__ if name != "state"}
