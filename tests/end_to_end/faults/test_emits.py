"""Promise 8 while the store is full, and when a lane moves to another runner."""

from dataclasses import replace
from itertools import groupby

import psutil

from tests.harness.brokers import on_broker, stored_events
from tests.harness.stack import flow, with_shop_steps
from tests.harness.waiting import until

TRIGGERS = "TIDEGATE_TRIGGERS"
TOML = """
[policies]
dedupe_window = "1s"
[topics.counted]
[topics.told]
[flows.listener]
topic = "told"
steps = [{ python = "shop:mark" }]
""" + (
    flow("tells", steps='[{ python = "shop:tell" }]')
    + flow(
        "counts", "concurrency = 4", webhook='key = "json:key"', steps='[{ python = "shop:count" }]'
    )
)


def published(url, topic):
    return stored_events(url, TRIGGERS, topic)


def leave_room(url, room):
    async def cap(js):
        info = await js.stream_info(TRIGGERS)
        await js.update_stream(replace(info.config, max_bytes=info.state.bytes + room))

    on_broker(url, cap)


def test_a_full_store_holds_emits_back_and_loses_none(project):
    stack = with_shop_steps(project(TOML)).up()
    stack.post("flows/tells/deactivate")
    teller = stack.send("tells", {"times": 40, "padding": 1000, "state": {"told": 40}})
    leave_room(stack.nats, 0)
    stack.post("flows/tells/activate")
    assert stack.settled(teller)["status"] == "SUCCESS"
    until(lambda: "add emitted events to their topics" in stack.output())
    assert stack.get("flows/tells/state") == {"told": 40}
    assert published(stack.nats, "told") == []

    # What fits does not wait for the rest, for which a small store may never have room at once.
    leave_room(stack.nats, 20_000)
    until(lambda: stack.journal("mark"))
    assert len(published(stack.nats, "told")) < 40

    leave_room(stack.nats, 10**7)
    until(lambda: len(stack.journal("mark")) >= 40)
    events = published(stack.nats, "told")
    assert [event["data"]["n"] for event in events] == list(range(40))
    assert [mark["id"] for mark in stack.journal("mark")] == [event["id"] for event in events]


def test_a_count_goes_on_when_its_lane_moves_between_runners(project, broker):
    stack = with_shop_steps(project(TOML))
    stack.serve_all(broker, services=("gateway", "queue"))
    # They share a data folder, so a takeover needs no lease. Each still has its own file of states.
    runners = {runner.pid: runner for runner in (stack.serve("runner", broker) for _ in range(2))}
    sent, owners = [], []

    def count():
        """Gives the runner that has started the cycle."""
        sent.append(stack.send("counts", {"key": "a", "hang": "hold"}))
        worker = until(lambda: stack.journal("hanging", id=sent[-1]))[0]["pid"]
        return psutil.Process(worker).ppid()

    def has_moved_there_and_back():
        owners.append(count())
        # A lane is free for any runner once its run has ended.
        until(lambda: stack.settled(sent[-1]) and not stack.get("runs", status="RUNNING")["items"])
        return len(list(groupby(owners))) >= 3

    until(has_moved_there_and_back, 60)
    (stack.folder / "hold").touch()
    runners[count()].kill()
    until(lambda: len(stack.journal("hanging", id=sent[-1])) == 2)
    (stack.folder / "hold").unlink()
    count()

    until(lambda: sent[-1] in [event["causedby"] for event in published(broker.url, "counted")])
    told = [(event["data"]["n"], event["causedby"]) for event in published(broker.url, "counted")]
    assert told == list(enumerate(sent, 1))
    assert stack.get("flows/counts/state", key="a") == {"n": len(sent)}
