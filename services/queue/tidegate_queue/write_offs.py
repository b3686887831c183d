"""Puts triggers that never had an outcome into the history, where their status then stays."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tidegate.basics.statuses import Status
from tidegate.model import outcomes, subjects
from tidegate.model.catalog import Dropper
from tidegate.model.events import Outcome, RunDue, TriggerEvent, TriggersWrittenOff
from tidegate.store.log import Log

_PER_EVENT = 1000


class WriteOff(NamedTuple):
    kind: str
    webhook: str | None
    outcome: Outcome


def of(seq: int, trigger: TriggerEvent) -> list[WriteOff]:
    """Empty for a tick that drains a webhook, which has no status."""
    if isinstance(trigger, RunDue) and trigger.webhook:
        return []
    at = trigger.received_at
    return [
        WriteOff(trigger.kind, trigger.webhook, outcomes.of(seq, trigger, Status.SKIPPED, at, at))
    ]


async def record(log: Log, queue: str, found: Iterable[WriteOff], who: Dropper) -> None:
    groups: dict[tuple[str, str | None], list[Outcome]] = defaultdict(list)
    for kind, webhook, outcome in found:
        groups[kind, webhook].append(outcome)
    for (kind, webhook), group in groups.items():
        for start in range(0, len(group), _PER_EVENT):
            some = group[start : start + _PER_EVENT]
            await log.append(
                subjects.RETENTION, TriggersWrittenOff(queue, kind, webhook, some, *who)
            )
