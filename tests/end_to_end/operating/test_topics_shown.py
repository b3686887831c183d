"""What operators and subscribers see of topics: commands, pages, metrics and real clients."""

import base64
import contextlib
import json
import re
import signal
import sqlite3
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import nats
import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import ROOT
from tests.harness.brokers import BrokerWithReader, on_broker, stored_events
from tests.harness.browser import chromium, sign_in
from tests.harness.stack import ADMIN_TOKEN, flow, with_shop_steps
from tests.harness.waiting import until
from tidegate.basics.ids import new_id
from tidegate.project import project_file

TRIGGERS, SUBJECT = "TIDEGATE_TRIGGERS", "tidegate.topics.order_imported"
READER, SIGNER = "reader-token-0123456789", base64.b64encode(b"signs" * 6).decode()
BILLING = ROOT / "examples/billing"
WAIT = """[
  { name = "paid", wait_for = { topic = "paid", key = "${trigger.json.n}", timeout = "1h" } }]"""
PROJECT = f"""
variables.signer = {{ type = "secret", env = "SIGNER" }}
readers.billing = {{ token = "{READER}", topics = ["order_imported"] }}
{(BILLING / "tidegate.toml").read_text()}
{flow("tells", steps='[{ python = "shop:tell" }]')}
{flow("carts", 'result = "${steps.paid.json}"', steps=WAIT)}
[topics.told]
[topics.paid]
key = "json:n"
lanes = 2
description = "<b>Paid</b> carts"
[flows.books]
topic = "paid"
steps = [{{ python = "shop:hang_while", args.name = "slow" }}, {{ sleep = "1ms" }}]
[flows.signs]
steps = [{{ http = {{ url = "http://127.0.0.1/never-run", sign = ["${{signer}}"] }} }}]
"""


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with contextlib.closing(BrokerWithReader(tmp_path_factory.mktemp("broker"))) as started:
        yield started


@pytest.fixture(scope="module")
def stack(broker, module_project):
    env = {"SIGNER": SIGNER, "BILLING_NATS": broker.reader_url}
    stack = with_shop_steps(module_project(PROJECT, env))
    stack.services = stack.serve_all(broker)
    return stack


def emitted(stack, trigger_id):
    return until(lambda: stack.get(f"triggers/{trigger_id}")["emitted"])[0]["id"]


def order(stack, number):
    return emitted(stack, stack.send("orders", {"order": number}))


def metrics(stack, label):
    reply = stack.http.get("/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"})
    samples = (s for family in text_string_to_metric_families(reply.text) for s in family.samples)
    found = (s for s in samples if {k: v for k, v in s.labels.items() if k != "process"} == label)
    return {s.name.removeprefix("tidegate_"): s.value for s in found}


def new_consumer(broker):
    """As docs/reference/events.md has the operator do it."""

    async def create(js):
        with contextlib.suppress(nats.js.errors.NotFoundError):
            await js.delete_consumer(TRIGGERS, "billing")
        await js.add_consumer(TRIGGERS, durable_name="billing", filter_subject=SUBJECT, ack_wait=5)

    on_broker(broker.url, create)


def test_the_cloudevents_sdk_reads_an_event_from_the_read_only_user_and_from_sse(stack, broker):
    new_consumer(broker)
    emitted(stack, stack.send("tells", {}))
    event = order(stack, 1990)

    async def fetch(js):
        events = await js.pull_subscribe(SUBJECT, "billing", TRIGGERS)
        (message,) = await events.fetch(1)
        await message.ack_sync(5)
        info = await events.consumer_info()
        assert info.num_pending == info.num_ack_pending == 0
        return message.data

    headers = {"Authorization": f"Bearer {READER}", "Last-Event-ID": "0"}
    with stack.http.stream("GET", "/api/events?topic=order_imported", headers=headers) as reply:
        sent = next(line[6:] for line in reply.iter_lines() if line.startswith("data: "))
    for document in (on_broker(broker.reader_url, fetch), sent):
        parsed = JSONFormat().read(CloudEvent, document)
        assert (parsed.get_type(), parsed.get_id()) == ("order_imported", event)
        assert parsed.get_data() == {"order": 1990}
        assert parsed.get_extension("causedby") == stack.get(f"triggers/{event}")["causedBy"]


def test_billing_misses_nothing_while_down_and_charges_nothing_twice(stack, broker):
    def caught_up():
        info = on_broker(broker.url, lambda js: js.consumer_info(TRIGGERS, "billing"))
        return info.num_pending == info.num_ack_pending == 0

    def bill():
        process = stack.start(command=[sys.executable, BILLING / "billing.py"])
        until(caught_up, 40)
        process.kill()
        process.wait()
        with contextlib.closing(sqlite3.connect(stack.folder / "ledger.sqlite")) as ledger:
            return ledger.execute("SELECT * FROM charges ORDER BY rowid").fetchall()

    new_consumer(broker)
    first = order(stack, 100)
    before = bill()
    assert before[-1] == (first, 100)
    second = order(stack, 200)
    assert bill() == [*before, (second, 200)]
    # With a new consumer, every event is delivered again.
    new_consumer(broker)
    assert bill() == [*before, (second, 200)]


def paused_cart(stack, number):
    cart = stack.send("carts", {"n": number})
    until(lambda: stack.get(f"triggers/{cart}")["status"] == "SCHEDULED")
    return cart


def test_only_an_event_with_its_key_ends_a_wait_for_a_topic(stack):
    other, cart = paused_cart(stack, 7), paused_cart(stack, 0)
    stack.send("tells", {"topic": "paid", "padding": 2})
    assert stack.settled(cart)["result"] == {"n": 0, "padding": "xx"}
    assert stack.get(f"triggers/{other}")["status"] == "SCHEDULED"
    stack.post("topics/paid", json={"n": 7})
    assert stack.settled(other)["result"] == {"n": 7}


def test_the_console_shows_a_topic_and_links_to_it(stack):
    cart, event = paused_cart(stack, 8), stack.post("topics/paid", json={"n": 9})["triggerId"]
    with chromium() as browser:
        page = browser.new_page(base_url=stack.url, viewport={"width": 375, "height": 800})
        page.goto("/")
        sign_in(page)
        page.get_by_role("link", name="Topics").click()
        expect(page.locator("tbody a")).to_have_text(["order_imported", "paid", "told"])
        page.get_by_role("link", name="paid").click()
        expect(page.locator("dd")).to_have_text(["0", "books", "carts", "json:n", "2"])
        expect(page.get_by_text("<b>Paid</b> carts")).to_be_visible()
        expect(page.locator("tbody a").first).to_have_attribute("title", event)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        expect(page.get_by_role("link", name="Triggers")).to_be_in_viewport(ratio=1)
        newer = stack.post("topics/paid", json={"n": 10})["triggerId"]
        expect(page.locator("tbody a").first).to_have_attribute("title", newer)
        assert not re.search("webhook|/hooks/", page.locator("main").inner_text(), re.IGNORECASE)

        for path in ("flows/books", "flows/carts", f"triggers/{cart}", f"triggers/{event}"):
            page.goto(f"/{path}")
            expect(page.locator('main a[href="/topics/paid"]')).to_have_count(1)
            assert "/webhooks/paid" not in page.content()
        assert [page.goto(path).status for path in ("/webhooks/paid", "/topics/carts")] == [404] * 2


def test_commands_call_a_topic_a_topic(stack):
    event = stack.settled(stack.post("topics/paid", json={"n": 11})["triggerId"])
    heading, *rows = stack.cli("flows").splitlines()
    assert next(r for r in rows if r.startswith("books")).index("paid") == heading.index("TOPIC")
    said = stack.cli("replay", "--topic", "paid", "--since", event["receivedAt"], "--yes")
    assert event["id"] in said and "Replayed: 1." in said
    tail = stack.start("tail", "--type", "TriggerReceived", "--after", "0")
    until(lambda: f"topic=paid triggerId={event['id']}" in stack.output())
    tail.send_signal(signal.SIGINT)


def test_an_export_keeps_topics_signing_and_what_readers_may_follow(stack):
    exported = stack.cli("export")
    assert project_file.parse(exported) == project_file.parse(PROJECT)
    assert SIGNER not in exported and READER not in exported
    assert "No changes" in stack.apply(exported)


def test_each_event_is_counted_once_whatever_its_flows_do(stack):
    before = metrics(stack, {"topic": "paid"})["topic_events_total"]
    emitted(stack, stack.send("tells", {"topic": "paid", "times": 2}))
    event = stack.settled(stack.post("topics/paid", json={"n": 12})["triggerId"])["id"]
    (replayed,) = stack.post("triggers/replay", json={"ids": [event]})["items"]
    stack.settled(replayed["triggerIds"][0])
    assert metrics(stack, {"topic": "paid"})["topic_events_total"] == before + 3


def test_the_doctor_names_the_topic_of_a_flow_that_is_backed_up(stack, broker):
    (stack.folder / "slow").touch()
    hanging = stack.post("topics/paid", json={"n": 13})["triggerId"]
    stack.running(hanging)
    # A wait counts as long only after five minutes, so an old copy is stored behind it.
    stored = (e for e in stored_events(broker.url, TRIGGERS) if e["type"] == "TriggerReceived")
    (old,) = (event for event in stored if event["data"]["triggerId"] == hanging)
    subject, _ = old.pop("natsSubject"), old.pop("storedAt")
    long_ago = datetime.now(UTC) - timedelta(minutes=10)
    old["data"] |= {"triggerId": new_id(), "receivedAt": long_ago.isoformat()}
    on_broker(broker.url, lambda js: js.publish(subject, json.dumps(old).encode()))
    until(lambda: re.search(r"books has \d waiting in topic paid, .* 10 min", stack.findings()))
    (stack.folder / "slow").unlink()


def test_events_held_back_by_a_full_store_or_no_queue_service_are_shown(stack, broker):
    async def cap(js, full):
        info = await js.stream_info(TRIGGERS)
        await js.update_stream(
            replace(info.config, max_bytes=info.state.bytes + 1500 if full else 2**30)
        )

    def advice():
        found = stack.get("doctor")["items"]
        return [(f["level"], f["what"], f["advice"]) for f in found if "flow tells" in f["what"]]

    def outbox():
        found = metrics(stack, {"flow": "tells"})
        return found["outbox_events"], found["outbox_oldest_seconds"] > 0

    waits = "flow tells has emitted events that wait for their topics: "
    assert outbox() == (0, False) and advice() == []
    # With this, the little room that the cap leaves is under 5% of the store.
    stack.settled(stack.post("topics/told", json="x" * 50_000)["triggerId"])
    before = metrics(stack, {"topic": "told"})["topic_events_total"]
    on_broker(broker.url, lambda js: cap(js, full=True))
    stack.settled(stack.send("tells", {"times": 5, "padding": 50_000}))
    until(lambda: "cannot add emitted events to their topics" in stack.findings())
    ((level, what, how),) = advice()
    assert (level, what) == ("problem", f"{waits}5") and "--max-store" in how

    stack.services["queue"].kill()
    stack.services["queue"].wait()
    on_broker(broker.url, lambda js: cap(js, full=False))
    # So many events are stored in several parts.
    stack.settled(stack.send("tells", {"times": 300, "padding": 2000}))
    assert outbox() == (305, True)
    stack.settled(stack.send("tells", {"times": 10, "padding": 1_000_000}))
    ((level, what, how),) = advice()
    assert level == "problem" and what.startswith(f"{waits}at least 31") and "serve queue" in how

    stack.serve("queue", broker)
    until(lambda: metrics(stack, {"topic": "told"})["topic_events_total"] == before + 315)
    assert outbox() == (0, False) and advice() == []
