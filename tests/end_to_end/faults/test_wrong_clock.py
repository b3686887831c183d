"""What a process leaves in the log while its clock is a day ahead must not silence a flow."""

import json
import time
from datetime import UTC, datetime, timedelta

from tests.harness.brokers import on_broker, stored_events
from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate.model import cloudevents, subjects
from tidegate.model.events import RunDue
from tidegate.store import streams

TICKS = '[flows.ticks]\nschedule = { every = "1s" }\nsteps = [{ python = "scripted:step" }]\n'


def test_a_schedule_and_a_throttle_resume_with_the_right_clock(project):
    stack = project(TICKS + flow("orders", 'throttle = "10/s"')).up()
    flows = stored_events(stack.nats, streams.DEFINITIONS)[0]["data"]["flows"]
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    tick = cloudevents.encode(RunDue("early", "schedule", tomorrow, 1, due_at=tomorrow), "test")
    booked = subjects.shared_value("throttle", flows["orders"]["id"])
    on_broker(stack.nats, lambda js: js.publish(subjects.tick_queue(flows["ticks"]["id"]), tick))
    on_broker(stack.nats, lambda js: js.publish(booked, str(time.time() + 86400).encode()))

    assert stack.settled(stack.send("orders"))["status"] == "SUCCESS"
    until(lambda: stack.journal("start", id="early"))
    count = len(stack.journal("start", flow="ticks"))
    until(lambda: len(stack.journal("start", flow="ticks")) > count + 2)
    instants = [e["data"]["dueAt"] for e in stored_events(stack.nats, streams.TRIGGERS, "RunDue")]
    assert len(set(instants)) == len(instants)


def failure_in(event):
    (of_queue,) = event["data"]["changes"]["keys"].values()
    (entry,) = of_queue.values()
    return entry["failure"]


def test_a_retry_that_a_wrong_clock_timed_is_made_once_and_then_waits_again(project):
    stack = project(flow("orders", 'retry = { for = "1h", delay = "10m" }')).up()
    trigger = stack.send("orders", {"do": "fail"})
    (event,) = until(lambda: stored_events(stack.nats, streams.RUNS, "RunFinished"))
    subject, _ = event.pop("natsSubject"), event.pop("storedAt")
    failure = failure_in(event)
    failure["since"] = failure["retryAt"] = (datetime.now(UTC) + timedelta(days=1)).isoformat()
    on_broker(stack.nats, lambda js: js.publish(subject, json.dumps(event).encode()))
    stack.send("orders")
    until(lambda: len(stored_events(stack.nats, streams.RUNS, "RunFinished")) > 2)
    failure = failure_in(stored_events(stack.nats, streams.RUNS, "RunFinished")[-1])
    assert datetime.fromisoformat(failure["since"]) < datetime.now(UTC)
    assert len(stack.journal("start", id=trigger)) == 2
