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
    """Returns the trigger's write-off. A tick that drains a webhook has no status and gets none."""
    if isinstance(trigger, RunDue) and trigger.webhook:
        return []
    outcome = outcomes.of(seq, trigger, Status.SKIPPED, trigger.received_at, trigger.received_at)
    return [WriteOff(trigger.kind, trigger.webhook, outcome)]


async def record(log: Log, queue: str, found: Iterable[WriteOff], who: Dropper) -> None:
    groups: dict[tuple[str, str | None], list[Outcome]] = defaultdict(list)
    for kind, webhook, outcome in found:
        groups[kind, webhook].append(outcome)
    for (kind, webhook), group in groups.items():
        for i in range(0, len(group), _PER_EVENT):
            event = TriggersWrittenOff(queue, kind, webhook, group[i : i + _PER_EVENT], *who)
            await log.append(subjects.RETENTION, event)
