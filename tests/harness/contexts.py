from datetime import UTC, datetime

from tidegate import Context, Trigger
from tidegate.model.events import (
    LaneState,
    RunStarted,
    TriggerReceived,
)
from tidegate.model.subjects import webhook_queue

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def received(trigger_id="t1", content_type="", **fields):
    headers = [("content-type", content_type)] if content_type else []
    return TriggerReceived(trigger_id, "webhook", NOON, 1, headers=headers, **fields)


def context(variables, body=b"", content_type=""):
    return Context(
        trigger=Trigger(received(content_type=content_type), body),
        flow="orders",
        run_id="r1",
        attempt=1,
        variables=variables,
        actual_runtime=NOON,
        last_runtime=None,
        write=lambda level, text: None,
    )


QUEUE = webhook_queue("w1")
STARTED = RunStarted(
    run_id="r1",
    flow="orders",
    flow_id="f1",
    runner="a",
    kind="webhook",
    queue=QUEUE,
    started_at=NOON,
    state=LaneState(places={QUEUE: 5}),
    current=10,
)
