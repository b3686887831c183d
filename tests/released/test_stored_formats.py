"""The log of every release still opens, and its unfinished work still runs."""

import asyncio
import json
import tarfile
from pathlib import Path

import nats
import pytest

from tests.harness.waiting import until
from tests.released.record import LARGE
from tidegate.store import streams

RECORDED = sorted(Path(__file__).with_name("stored").glob("*.jsonl"))
FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/expected.json"))
assert RECORDED
assert FOLDERS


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


def ran(stack, flow):
    lines = (stack.folder / "ran").read_text().splitlines()
    return [line.split()[1] for line in lines if line.split()[0] == flow]


@pytest.mark.parametrize("source", ["data folder", "backup"])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_released_store_opens_with_every_kind_of_unfinished_work(project, folder, source):
    stack, expected = project(), json.loads((folder / "expected.json").read_text())
    with tarfile.open(folder / "project.tar.gz") as tar:
        members = [one for one in tar if "/" not in one.name] if source == "backup" else None
        tar.extractall(stack.folder, members, filter="data")
    if source == "backup":
        stack.cli("restore", folder / "backup.zip")
    (stack.folder / "mended").touch()
    stack.up()
    assert "definitions changed: 0" in stack.output()

    # The run that was open and the pending alarm go on unaided. All else is as it was left.
    resumed = {one: "SUCCESS" for one, _ in expected["waiting"]["hangs"]}
    until(
        lambda: (
            {one: stack.get(f"triggers/{one}")["status"] for one in expected["statuses"]}
            == expected["statuses"] | resumed
        ),
        40,
    )
    until(lambda: stack.get("flows/alarmed")["counts"]["SUCCESS"] == 1)
    assert stack.get(f"triggers/{expected['waiting']['retries'][0][0]}")["runs"][0]["retryAt"]
    assert stack.get(f"triggers/{expected['delayed']}")["status"] != "SKIPPED"
    for large in (expected["parked"], expected["waiting"]["stops"][-1][0]):
        assert stack.admin("GET", f"triggers/{large}/payload").content == LARGE

    for flow, waiting in expected["waiting"].items():
        stack.post(f"flows/{flow}/activate")
        until(lambda w=waiting: all(stack.settled(one)["status"] == "SUCCESS" for one, _ in w))
        keys = dict(waiting)
        assert sorted(ran(stack, flow), key=keys.get) == sorted(keys, key=keys.get)
    replay = stack.post("triggers/replay", json={"ids": [expected["parked"]]})["items"][0]
    assert stack.settled(replay["triggerIds"][0])["status"] == "SUCCESS"
    fresh = stack.settled(stack.send("rests"))["id"]
    assert ran(stack, "rests") == [fresh]
    assert len(ran(stack, "alarmed")) == 1
    assert stack.send("orders", {"id": 1}) == expected["repeated"]
    assert stack.http.post(expected["url"] + "&t=from-the-file").status_code == 200
    hook = expected["webhook"]
    assert stack.http.post(hook, params={"t": expected["token"]}).status_code == 200
    assert stack.http.post(hook, params={"t": "from-the-file"}).status_code == 401
    if steps := expected.get("steps"):
        go_on_where_the_steps_were(stack, **steps)


def go_on_where_the_steps_were(stack, held, batch, paused, erased):
    assert stack.admin("GET", f"triggers/{paused}/payload").content == LARGE
    assert stack.admin("GET", f"triggers/{erased}/payload").status_code == 410
    assert [one["id"] for one in stack.get("triggers", label="key:1")["items"]] == held[::-1]
    stack.send("payments", {"key": 1})
    for flow in ("holds", "batches"):
        stack.post(f"flows/{flow}/activate")
    stack.send("counts")
    for one in (*held, *batch, paused):
        until(lambda one=one: stack.settled(one)["status"] == "SUCCESS")
    assert [ran(stack, name) for name in ("first", "holds", "batches")] == [
        held[1:],
        held,
        batch[1:],
    ]
    until(lambda: len(ran(stack, "hears")) == 2)
    bodies = [stack.admin("GET", f"triggers/{one}/payload").json() for one in ran(stack, "hears")]
    assert bodies == [2, 3]


def test_triggers_under_32_bit_keys_stay_ahead_of_new_ones_with_the_same_key(project):
    folder = Path(__file__).with_name("stored") / "format-1"
    stack, expected = project(), json.loads((folder / "expected.json").read_text())
    with tarfile.open(folder / "project.tar.gz") as tar:
        tar.extractall(stack.folder, filter="data")
    (stack.folder / "mended").touch()
    flow = stack.up().get("flows/orders")["definition"] | {"concurrency": 100}
    assert stack.admin("PUT", "flows/orders", json=flow).is_success
    keys = dict(expected["waiting"]["orders"])
    keys |= {stack.send("orders", {"key": n % 6}): n % 6 for n in range(12)}
    stack.post("flows/orders/activate")
    until(lambda: all(stack.settled(one)["status"] == "SUCCESS" for one in keys))
    assert sorted(ran(stack, "orders"), key=keys.get) == sorted(keys, key=keys.get)
