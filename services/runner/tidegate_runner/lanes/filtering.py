"""Decides a flow's `when` in the runner, where a throttle or a gathering must know it early."""

import asyncio
from collections.abc import Sequence

from tidegate.basics.units import MIB
from tidegate.model.events import TriggerEvent
from tidegate.project import selectors
from tidegate.project.definitions import Flow
from tidegate.steps import filters
from tidegate.store.log import Log
from tidegate.store.objects import Gone, Objects

# Parsing a larger body in the runner's own process could delay its heartbeat.
_LARGEST_INSPECTED = 8 * MIB


async def matches(log: Log, flow: Flow, triggers: Sequence[TriggerEvent]) -> list[bool | None]:
    """Gives None for a trigger of which only a cycle can tell."""
    if not flow.when:
        return [True] * len(triggers)
    found = await asyncio.to_thread(lambda: [filters.verdict(flow, t, t.body) for t in triggers])
    if any(selectors.parse(text).source != "header" for text in flow.when):
        for place, trigger in enumerate(triggers):
            if trigger.object and filters.applies(flow, trigger):
                found[place] = await _of_large(log, flow, trigger, trigger.object)
    return found


async def _of_large(log: Log, flow: Flow, trigger: TriggerEvent, name: str) -> bool | None:
    if trigger.size > _LARGEST_INSPECTED:
        return None
    try:
        body = await Objects(log).get(name)
    except Gone:
        return None
    return await asyncio.to_thread(filters.verdict, flow, trigger, body)
