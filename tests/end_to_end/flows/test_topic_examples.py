"""The examples that emit events, or gather them."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

from tests.harness.receiver import receiver
from tests.harness.waiting import until

EXAMPLES = Path(__file__).parents[3] / "examples"


def events_of(stack, topic):
    items = stack.get("triggers", topic=topic)["items"]
    return [stack.admin("GET", f"triggers/{item['id']}/payload").json() for item in reversed(items)]


def test_a_poller_that_is_killed_between_pages_neither_skips_nor_doubles_an_order(project):
    halfway, killed = threading.Event(), threading.Event()

    def shop(request):
        after = int(request.path.rpartition("=")[2])
        if after == 10:
            halfway.set()
            killed.wait(30)
        orders = [{"id": n, "customer": n % 3} for n in range(after, min(after + 10, 25))]
        page = {"orders": orders, "cursor": after + len(orders), "more": after + 10 < 25}
        return 200, {}, json.dumps(page).encode()

    stack = project(env={"NO_PROXY": "*"})
    shutil.copytree(EXAMPLES / "poller", stack.folder, dirs_exist_ok=True)
    with receiver(shop) as api:
        toml = (stack.folder / "tidegate.toml").read_text()
        stack.write(toml.replace("http://127.0.0.1:9090", api.url))
        first = stack.up().post("flows/poll/runs")["triggerId"]
        assert halfway.wait(30)
        os.kill(stack.pid("serve runner"), signal.SIGKILL)
        killed.set()
        for poll in (first, stack.post("flows/poll/runs")["triggerId"]):
            assert stack.settled(poll)["status"] == "SUCCESS"
    until(lambda: stack.get("flows/import_order")["counts"]["SUCCESS"] >= 25)
    assert [order["id"] for order in events_of(stack, "new_order")] == list(range(25))
    assert stack.get("flows/poll/state") == {"cursor": 25}


def test_an_array_is_split_into_a_trigger_for_each_new_event(project):
    stack = project(env={"SENDGRID_TOKEN": "a-long-enough-token"})
    shutil.copytree(EXAMPLES / "mail_events", stack.folder, dirs_exist_ok=True)
    stack.up()
    kinds = ["bounce", "open", "dropped"]
    events = [{"sg_event_id": kind, "email": "ada@example.com", "event": kind} for kind in kinds]
    for array in (events[:2], events):
        stack.send("sendgrid", array, params={"t": "a-long-enough-token"})
    until(lambda: stack.get("flows/note_bounce/state", key="ada@example.com") == {"bounces": 2})
    assert events_of(stack, "mail_event") == events


def test_stock_updates_go_in_batches_and_each_warehouse_is_reindexed_once(project):
    stack = project(env={"WAREHOUSE_TOKEN": "a-long-enough-token", "NO_PROXY": "*"})
    toml = (EXAMPLES / "stock_updates" / "tidegate.toml").read_text()
    changes = [{"warehouse": "north" if n % 10 else "south", "sku": n} for n in range(250)]
    with receiver() as shop:
        stack.write(toml.replace("http://127.0.0.1:9090", shop.url).replace('"30s"', '"1s"'))
        stack.up()
        for name in ("update_shop", "reindex"):
            stack.post(f"flows/{name}/deactivate")
        ids = [stack.send("stock", one, params={"t": "a-long-enough-token"}) for one in changes]
        for name in ("update_shop", "reindex"):
            stack.post(f"flows/{name}/activate")
        assert [stack.settled(ids[last])["status"] for last in (240, 249)] == ["SUCCESS"] * 2
    batches = [json.loads(r.body)["changes"] for r in shop.requests if r.path == "/stock"]
    assert sorted(map(len, batches)) == [25, 25, 200]
    north = [one for batch in batches for one in batch if one["warehouse"] == "north"]
    assert north == [one for one in changes if one["warehouse"] == "north"]
    others = sorted(r.path for r in shop.requests if r.path != "/stock")
    assert others == ["/reindex/north", "/reindex/south"]
