"""A discard against running cycles, and what is left of it afterwards."""

import asyncio

import nats

from tests.harness.brokers import stored_events
from tests.harness.stack import flow, url_flow
from tests.harness.waiting import until
from tidegate.store import catalog_snapshot, streams
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log


def test_what_is_reported_as_discarded_never_runs(project):
    stack, total = project(flow("orders")).up(), 0
    for _ in range(4):
        stack.post("flows/orders/deactivate")
        (stack.folder / "hold").touch()
        # The discard is to meet cycles in full flow, but must find some left however late it is.
        scripts = [{"sleep": 0.01}] * 140 + [{"do": "hang", "while": "hold"}] * 10
        sent = [stack.send("orders", script) for script in scripts]
        stack.post("flows/orders/activate")
        until(lambda sent=sent: stack.journal("start", id=sent[3]))
        answer = stack.post("triggers/discard", json={"flow": "orders", "status": "QUEUED"})
        (stack.folder / "hold").unlink()
        discarded, total = {item["id"] for item in answer["items"]}, total + len(sent)
        total += bool(stack.settled(stack.send("orders")))
        assert discarded
        assert discarded == set(sent) - {start["id"] for start in stack.journal("start")}
        assert sum(stack.get("flows/orders")["counts"].values()) == total


def test_a_discard_behind_a_hanging_cycle_does_not_wait_for_it(project):
    stack = project(flow("orders")).up()
    stack.post("flows/orders/deactivate")
    (stack.folder / "hold").touch()
    hanging, behind = stack.send("orders", {"do": "hang", "while": "hold"}), stack.send("orders")
    stack.post("flows/orders/activate")
    stack.running(hanging)
    assert stack.post("triggers/discard", json={"ids": [behind]})["count"] == 1
    # The runner has confirmed it, so the gateway did not have to outwait the runner's lease.
    assert stored_events(stack.nats, streams.RUNS, "LaneRestated")[-1]["data"]["state"]["owner"]
    (stack.folder / "hold").unlink()
    assert stack.settled(stack.send("orders"))["status"] == "SUCCESS"
    assert not stack.journal(id=behind)


def catalog_at_a_start(url):
    """The catalog, the revision of the snapshot that it began with, and the one folded whole."""

    async def load():
        async with await nats.connect(url) as client:
            await (log := Log("test")).attach(client)
            whole = LiveCatalog(log)
            whole.loaded.set()
            snapshot = await catalog_snapshot.load(log)
            return await LiveCatalog(log).catch_up(), snapshot.revision, await whole.catch_up()

    return asyncio.run(load())


def test_old_discards_and_edits_are_forgotten_and_every_status_stays(project):
    kept = flow("orders") + flow("waits") + url_flow("later")
    stack = project(kept + flow("removed")).up()
    for name in ("orders", "waits", "removed"):
        stack.post(f"flows/{name}/deactivate")
    sent = [stack.send("orders") for _ in range(50)]
    waits, _ = stack.send("waits"), stack.send("removed")
    delayed = stack.called("later", delayMinutes=60)
    for one in (*sent[:-1:2], waits, delayed):
        stack.post("triggers/discard", json={"ids": [one]})
    stack.apply(kept, "--discard-waiting")
    stack.post("flows/orders/activate")
    stack.settled(sent[-1])

    def shown():
        def statuses(**wanted):
            found = stack.get("triggers", **wanted)["items"]
            return [(t["id"], [(r["flow"], r["status"]) for r in t["runs"]]) for t in found]

        counts = [flow["counts"] for flow in stack.get("flows")["items"]]
        return statuses(), statuses(status="SKIPPED"), statuses(flow="orders"), counts

    before = shown()
    until(lambda: len(catalog_at_a_start(stack.nats)[0].discards) == 3, 60)
    started, snapshot, whole = catalog_at_a_start(stack.nats)
    assert snapshot > 20
    assert started == whole
    assert shown() == before
    stack.stop()
    for file in (stack.data / "projection").iterdir():
        file.unlink()
    stack.up().post("flows/waits/activate")
    until(lambda: shown() == before)
    assert len(stack.journal("start")) == 25
