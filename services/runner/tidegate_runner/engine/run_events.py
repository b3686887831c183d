"""Makes the events that tell how far a run has got, each small enough for the broker."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from tidegate.basics.batches import in_batches
from tidegate.basics.units import KIB
from tidegate.model.events import Outcome, RunEvent, RunFinished, RunProgressed
from tidegate_runner.engine.moments import Moment
from tidegate_runner.engine.runs import MAX_CYCLES, Run

# More step times could take RunFinished over an event's 1 MiB. RunProgressed has them already.
_MAX_STEP_TIMES = 20_000
# This leaves an event room for its changes, and for the sequences of batches in progress.
_OUTCOME_BYTES, _MOST_OUTCOMES = 512 * KIB, 2000
_CARRIED = set(RunEvent.__struct_fields__) - {"state", "base", "changes", "current", "beside"}


def portions(outcomes: list[Outcome]) -> list[list[Outcome]]:
    count = len(outcomes)
    if count <= MAX_CYCLES or (count <= _MOST_OUTCOMES and _size(outcomes) <= _OUTCOME_BYTES):
        return [outcomes]
    return list(in_batches(outcomes, _size, _MOST_OUTCOMES, _OUTCOME_BYTES))


def _size(outcomes: Outcome | list[Outcome]) -> int:
    return len(msgspec.json.encode(outcomes))


def news(run: Run, now: Moment, state: dict[str, Any]) -> Iterator[RunEvent]:
    """Reports the outcomes that no event has had yet."""
    fields: dict[str, Any] = {name: getattr(run.started, name) for name in _CARRIED} | state
    reported, run.reported, listed = run.reported, len(run.outcomes), run.outcomes
    if not run.is_over or len(portions(listed)) > 1:
        parts = portions(listed[reported:])
        for number, part in enumerate(parts, 1):
            # What a later part reports must not seem to wait meanwhile.
            running = sorted([*run.running, *(o.seq for rest in parts[number:] for o in rest)])
            current, beside = next(iter(running), None), running[1:]
            yield RunProgressed(
                **fields, current=current, beside=beside, opened=run.opened, triggers=part
            )
        if not run.is_over:
            return
        listed = [outcome for outcome in listed if outcome.is_cycle]
        reported = len(listed)
    if sum(len(o.steps) for o in listed) > _MAX_STEP_TIMES:
        bare = (replace(o, steps=[], recalled=[], passed_over=[]) for o in listed[:reported])
        listed = [*bare, *listed[reported:]]
    yield RunFinished(
        **fields,
        status=run.status,
        finished_at=now.time,
        triggers=listed,
        reported=reported,
        reason=run.reason,
        omitted=len(run.outcomes) - len(listed),
    )
