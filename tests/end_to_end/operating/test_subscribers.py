"""Other services on the broker: the events' form, and a read-only user."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time

import jsonschema
import nats
import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from tests.harness.brokers import BrokerWithReader, stored_events
from tests.harness.stack import ADMIN_TOKEN, flow, url_flow, with_shop_steps
from tests.harness.waiting import until
from tidegate.basics.ids import new_id
from tidegate.client import Client
from tidegate.model import json_schemas
from tidegate_gateway.feed.feed_items import STREAM_OF_TYPE

STREAMS = ("TIDEGATE_DEFINITIONS", "TIDEGATE_TRIGGERS", "TIDEGATE_RUNS")
PROJECT = (
    flow("good")
    + flow("stops", 'on_failure = "later"')
    + flow("parks", 'on_error = "park"')
    + flow("picky", 'when = { "json:n" = 1 }')
    + '[flows.twin]\nwebhook = "picky"\nsteps = [{ python = "scripted:step" }]\n'
    + flow("small", webhook="max_body = 20")
    + '[webhooks.guarded]\ntoken = "a-long-enough-token"\n'
    + "[webhooks.unused]\n"
    + url_flow("later")
)
TELLING = "[topics.told]\n" + flow("tells", steps='[{ python = "shop:tell" }]')
OF_SCHEDULES_AND_RETENTION = {
    *(
        "RunDue",
        "TickSkipped",
        "TriggersSkipped",
        "RunCounted",
        "WebhookDeactivated",
        "WebhookDeleted",
    ),
    *("PayloadsExpired", "HistoryExpired", "TriggersWrittenOff", "StatesRestated"),
}
OF_DAMAGE_AND_OLD_DISCARDS = {"LogDamaged", "SequenceFilled", "DiscardsForgotten"}
PLAIN_READER = """
import asyncio, json, sys
import nats

async def main():
    client = await nats.connect(sys.argv[1])
    runs = await client.jetstream().subscribe("tidegate.runs.good.>", ordered_consumer=True)
    async for message in runs.messages:
        if (event := json.loads(message.data))["type"] == "RunFinished":
            print(json.dumps(event["data"]))
            break
    await client.close()

asyncio.run(main())
assert not [name for name in sys.modules if name.startswith("tidegate")]
"""


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with contextlib.closing(BrokerWithReader(tmp_path_factory.mktemp("broker"))) as started:
        yield started


@pytest.fixture(scope="module")
def stack(broker, module_project):
    stack = module_project(PROJECT).up("--nats", broker.url, "--nats-monitor", broker.monitor)
    stack.first = stack.send("good", {"do": "talk"})
    stack.parked = stack.send("parks", {"do": "fail", "private": "in the body"})
    stack.settled(stack.first), stack.settled(stack.parked)
    return stack


def test_real_events_fit_the_schemas_and_the_cloudevents_sdk(stack, broker):
    delayed = stack.called("later", delayMinutes=5)
    failed, skipped = stack.send("stops", {"do": "fail"}), stack.send("picky", {"n": 2})
    stack.settled(failed), stack.settled(skipped)
    naps = '[{ sleep = "1ms" }, { python = "scripted:step" }, { command = ["sleep", "0.1"] }]'
    napping = flow("naps", "auto_commit = true", 'result = "${trigger.id}"', steps=naps)
    with_shop_steps(stack).apply(PROJECT + flow("holds", 'on_error = "hold"') + napping + TELLING)
    teller = stack.send("tells", {"state": {"a": 1}, "times": 2, "padding": 200_000})
    until(lambda: len(stack.get(f"triggers/{teller}")["emitted"]) == 2)
    stack.settled(stack.send("naps", {}))
    held = stack.settled(stack.send("holds", {"do": "flaky", "times": 1}))["id"]
    stack.post(f"triggers/{held}/retry")
    until(lambda: stack.get(f"triggers/{held}")["status"] == "SUCCESS")
    stack.post("triggers/discard", json={"ids": [failed, delayed, stack.parked]})
    stack.post("flows/stops/activate")
    stack.post("triggers/replay", json={"ids": [skipped], "flow": "twin"})
    stack.post("triggers/erase", json={"ids": [held]})
    store_overdue_copy(broker, delayed)
    stack.post("flows/good/deactivate")
    for script in ({"sleep": 0.15}, {"sleep": 0.15}, {"do": "hang"}):
        hanging = stack.send("good", script)
    stack.post("flows/good/activate")
    stack.post(f"runs/{stack.running(hanging)}/cancel")
    assert (
        checked_types(broker)
        >= set(STREAM_OF_TYPE) - OF_SCHEDULES_AND_RETENTION - OF_DAMAGE_AND_OLD_DISCARDS
    )


def store_overdue_copy(broker, delayed):
    """The shortest delay is a minute."""
    (event,) = (e for e in stored_events(broker.url, STREAMS[1]) if delayed in e["natsSubject"])
    copy, _ = new_id(), event.pop("storedAt")
    subject = event.pop("natsSubject").replace(delayed, copy)
    event["data"] |= {"triggerId": copy, "dueAt": event["time"]}

    async def store():
        async with await nats.connect(broker.url) as client:
            await client.jetstream().publish(subject, json.dumps(event).encode())

    asyncio.run(store())


def checked_types(broker):
    whole, api = jsonschema.Draft202012Validator(json_schemas.events()), json_schemas.asyncapi()
    seen = set()
    for event in (event for stream in STREAMS for event in stored_events(broker.url, stream)):
        subject, _ = event.pop("natsSubject").split("."), event.pop("storedAt")
        if subject[1] == "topics":
            parsed = JSONFormat().read(CloudEvent, json.dumps(event))
            assert (parsed.get_type(), parsed.get_data()["padding"][0]) == (subject[2], "x")
            continue
        whole.validate(event)
        message = f"#/components/messages/{event['type']}/payload"
        jsonschema.Draft202012Validator({**api, "$ref": message}).validate(event)
        parsed = JSONFormat().read(CloudEvent, json.dumps(event))
        assert (parsed.get_type(), parsed.get_data()) == (event["type"], event["data"])
        assert any(
            event["type"] in channel["messages"] and fits(subject, channel["address"].split("."))
            for channel in api["channels"].values()
        ), subject
        assert not whole.is_valid(event | {"data": {}})
        seen.add(event["type"])
    return seen


def fits(subject, address):
    pairs = zip(subject, address, strict=False)
    return len(subject) == len(address) and all(a == b or b[0] == "{" for a, b in pairs)


def test_plain_nats_reads_a_finished_run(stack, broker):
    said = subprocess.check_output([sys.executable, "-c", PLAIN_READER, broker.url], timeout=30)
    run = json.loads(said)
    assert (run["flow"], run["status"]) == ("good", "SUCCESS")
    assert [(t["id"], t["status"]) for t in run["triggers"]] == [(stack.first, "SUCCESS")]


async def test_a_nats_request_triggers_a_webhook(stack, broker):
    async with await nats.connect(broker.url) as client:

        async def ask(webhook, body, **headers):
            reply = await client.request(f"tidegate.in.{webhook}", body, 10, headers=headers)
            return json.loads(reply.data)

        accepted = await ask("good", b'{"n": 7}', **{"Content-Type": "application/json"})
        assert (await ask("guarded", b""))["status"] == "QUEUED"
        assert (await ask("guarded", b"", **{"Content-Length": "9" * 5000}))["status"] == "QUEUED"
        assert (await ask("nope", b"{}"))["status"] == 404
        assert (await ask("small", b"x" * 21))["status"] == 413
    trigger = stack.settled(accepted["triggerId"])
    assert (trigger["status"], trigger["contentType"]) == ("SUCCESS", "application/json")
    assert stack.admin("GET", f"triggers/{trigger['id']}/payload").content == b'{"n": 7}'


async def test_the_read_only_user_gets_run_events_and_reaches_nothing_else(stack, broker):
    await new_consumer(broker)
    async with await nats.connect(broker.reader_url) as reader:
        overheard = await reader.subscribe(">")
        stack.settled(stack.send("good"))
        await reader.flush()
        assert overheard.pending_msgs == 0
        await overheard.unsubscribe()

        calls = ("STREAM.MSG.GET", "DIRECT.GET", "CONSUMER.CREATE", "STREAM.PURGE")
        for subject in (
            *(f"$JS.API.{call}.{stream}" for call in calls for stream in STREAMS),
            "$JS.API.DIRECT.GET.OBJ_tidegate-payloads",
            "$JS.API.CONSUMER.DURABLE.CREATE.TIDEGATE_RUNS.billing",
            "$JS.API.CONSUMER.CREATE.TIDEGATE_RUNS.billing.tidegate.runs.>",
            "tidegate.in.good",
            "tidegate.runs.good.x.0",
        ):
            with pytest.raises(nats.errors.NoRespondersError):
                await reader.request(subject, b"{}", 5)

        runs = await reader.jetstream().pull_subscribe(
            "tidegate.runs.>", "billing", "TIDEGATE_RUNS"
        )
        messages = await runs.fetch(200, timeout=1)
        for message in messages[:-1]:
            await message.ack_sync(5)
        everything = b"".join(message.data for message in messages)
        assert stack.parked.encode() in everything
        assert b'"body"' not in everything and b"by print" not in everything

        stack.settled(newest := stack.send("good"))
        answers = await reader.subscribe("tidegate.in.good")
        for subject in (
            "$JS.API.CONSUMER.INFO.TIDEGATE_RUNS.billing",
            "$JS.API.CONSUMER.MSG.NEXT.TIDEGATE_RUNS.billing",
            messages[-1].reply,
        ):
            await reader.publish(subject, reply="tidegate.in.good")
            await answers.next_msg(5)
    stack.settled(last := stack.send("good"))
    assert [t["id"] for t in stack.get("triggers", limit=2)["items"]] == [last, newest]


async def new_consumer(broker):
    """As docs/reference/events.md has the operator do it."""
    async with await nats.connect(broker.url) as client:
        js = client.jetstream()
        with contextlib.suppress(nats.js.errors.NotFoundError):
            await js.delete_consumer("TIDEGATE_RUNS", "billing")
        await js.add_consumer(
            "TIDEGATE_RUNS", durable_name="billing", filter_subject="tidegate.runs.>", ack_wait=5
        )


def test_the_events_of_schedules_and_retention_fit_too(stack):
    periods = ("payload_retention", "history_retention", "unattached", "delete_after")
    with_shop_steps(stack).apply(PROJECT + TELLING)
    stack.settled(stack.send("tells", {"state": {"a": 2}}))
    brief = (
        'plan = "tiny"\nplans.tiny.monthly_runs = 1\n'
        + PROJECT
        + TELLING
        + '[flows.slow]\nschedule = { every = "1s" }\nsteps = [{ command = ["sleep", "6"] }]\n'
        + flow("drains", 'schedule = { every = "1s" }')
        + "[policies]\n"
        + "".join(f'{key} = "2s"\n' for key in periods)
    )
    with Client(stack.url, ADMIN_TOKEN) as client:
        events, missing = client.events(after="0"), set(OF_SCHEDULES_AND_RETENTION)
        # The feed is opened first, since events are soon purged.
        missing.discard(next(events)[1]["type"])
        stack.apply(brief)
        deadline = time.monotonic() + 40
        while missing:
            assert time.monotonic() < deadline, missing
            _, event = next(events)
            jsonschema.Draft202012Validator(json_schemas.events()).validate(event)
            missing.discard(event["type"])
