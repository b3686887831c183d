"""Spaces a flow's cycles, across its lanes and all runners."""

import asyncio
import time

from tidegate import meters, subjects, units
from tidegate.events import AppliedFlow
from tidegate.log import Log

# A longer wait is spent outside a run, and without a worker.
_LONGEST_WAIT = 1.0


async def take_turn(log: Log, flow: AppliedFlow) -> float | None:
    """None once a cycle may start. Otherwise the time at which to ask again."""
    if flow.definition.throttle is None:
        return None
    spacing = units.spacing(flow.definition.throttle)

    def book(last: meters.Reading) -> meters.Reading | None:
        start = max(time.time(), last[0] + spacing if last else 0)
        return (start,) if start - time.time() <= _LONGEST_WAIT else None

    last, booked = await meters.change(log, subjects.meter("throttle", flow.id), book)
    if booked is None:
        return last[0] + spacing - _LONGEST_WAIT / 2
    await asyncio.sleep(booked[0] - time.time())
    return None
