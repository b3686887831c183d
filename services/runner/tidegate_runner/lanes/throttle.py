"""Spaces a flow's cycles, across its lanes and all runners."""

import asyncio

from tidegate.basics import units, wall_clock
from tidegate.basics.times import CLOCK_SLACK
from tidegate.model import subjects
from tidegate.model.events import AppliedFlow, TriggerEvent
from tidegate.store import shared_values
from tidegate.store.log import Log
from tidegate_runner.lanes import filtering

# A lane that must wait longer than this for a permit does so outside a run, without a worker.
_LONGEST_WAIT = 1.0


async def needs_permit(log: Log, flow: AppliedFlow, trigger: TriggerEvent) -> bool:
    """A trigger that `when` skips needs no permit."""
    if flow.definition.throttle is None:
        return False
    return await filtering.matches(log, flow.definition, [trigger]) != [False]


async def take_permit(log: Log, flow: AppliedFlow) -> float | None:
    """Returns None once a cycle may start, or else the time at which to ask again."""
    if flow.definition.throttle is None:
        return None
    spacing = units.spacing(flow.definition.throttle)

    def book(last: shared_values.Reading) -> shared_values.Reading | None:
        now = wall_clock.seconds()
        # No permit is ever booked this far ahead, so the last one came from a wrong clock.
        if last and last[0] > now + CLOCK_SLACK.total_seconds():
            return (now,)
        start = max(now, last[0] + spacing if last else 0)
        return (start,) if start - now <= _LONGEST_WAIT else None

    last, booked = await shared_values.change(log, subjects.shared_value("throttle", flow.id), book)
    if booked is None:
        return last[0] + spacing - _LONGEST_WAIT / 2
    await asyncio.sleep(booked[0] - wall_clock.seconds())
    return None
