"""Builds outcomes. Each repeats its trigger's facts, so the run stream alone rebuilds history."""

from datetime import datetime
from typing import Any

from msgspec.structs import replace

from tidegate.basics.statuses import Status
from tidegate.model.events import Outcome, RunDue, TickSkipped, TriggerEvent

DISCARDED = "discarded by an operator"
FILTERED = "it does not match `when`"
# The id of the newer trigger follows.
SUPERSEDED = "superseded by trigger "
FLOW_REMOVED = "its flow was removed"
RESCHEDULED = "missed before the schedule was changed"
TOPIC_REMOVED = "its topic was removed"
# Only the first member of a batch has the whole error, since there can be thousands.
MEMBERS_ERROR = 200
_LONGEST_CONTENT_TYPE = 200


def of(
    seq: int, trigger: TriggerEvent, status: Status, began: datetime, ended: datetime, **more: Any
) -> Outcome:
    return Outcome(
        trigger.trigger_id,
        status,
        seq,
        trigger.received_at,
        trigger.size,
        began,
        ended,
        content_type=content_type(trigger),
        due_at=trigger.due_at,
        ticks=ticks(trigger),
        replay_of=trigger.replay_of,
        woken_at=trigger.woken_at,
        caused_by=trigger.caused_by,
        **more,
    )


def of_skipped_tick(seq: int, tick: TickSkipped) -> Outcome:
    at = tick.due_at
    outcome = Outcome(tick.trigger_id, Status.SKIPPED, seq, at, 0, at, at)
    return replace(outcome, reason=tick.reason, due_at=at, ticks=tick.ticks)


def content_type(trigger: TriggerEvent) -> str:
    return trigger.content_type[:_LONGEST_CONTENT_TYPE]


def ticks(trigger: TriggerEvent) -> int | None:
    return trigger.ticks if isinstance(trigger, RunDue) and trigger.kind == "schedule" else None
