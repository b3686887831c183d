"""The log of every release still opens, and its unfinished work still runs."""

import asyncio
import json
from pathlib import Path

import nats
import pytest

from tests.harness.waiting import until
from tidegate import streams

RECORDED = sorted(Path(__file__).with_name("stored").glob("*.jsonl"))
assert RECORDED


async def load(url, events):
    async with await nats.connect(url) as client:
        await streams.declare(client.jetstream(), None, 1)
        for subject, event in events:
            await client.jetstream().publish(subject, json.dumps(event).encode())


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_a_released_log_opens_whole(project, broker, path):
    expected, *events = map(json.loads, path.read_text().splitlines())
    asyncio.run(load(broker.url, events))
    stack = project()
    for service in ("gateway", "scheduler", "runner", "queue"):
        stack.serve(service, broker)
    until(
        lambda: stack.ready() and stack.admin("GET", f"triggers/{expected['parked']}").is_success,
        40,
    )

    def statuses():
        return {one: stack.get(f"triggers/{one}")["status"] for one in expected["statuses"]}

    until(lambda: statuses() == expected["statuses"])
    # Which of the two depends on today's date.
    until(
        lambda: stack.get(f"triggers/{expected['delayed']}")["status"] in ("SCHEDULED", "SUCCESS")
    )
    assert stack.admin("GET", f"triggers/{expected['waiting'][1]}/payload").json() == {"n": 1}
    (stack.folder / "mended").touch()
    stack.post("flows/stops/activate")
    replay = stack.post("triggers/replay", json={"ids": [expected["parked"]]})["items"][0]
    for one in (*expected["waiting"], *replay["triggerIds"]):
        until(lambda one=one: stack.settled(one)["status"] == "SUCCESS")
