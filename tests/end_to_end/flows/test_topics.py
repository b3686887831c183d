"""What cycles emit and keep in their state, and how others read and change both."""

import asyncio
import base64
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import nats
import pytest
from standardwebhooks import Webhook

from tests.harness.stack import ADMIN_TOKEN, flow, with_shop_steps
from tests.harness.waiting import until
from tidegate.client import ApiError, Client

READER = "reader-token-0123456789"
SIGNERS = {name: "whsec_" + base64.b64encode(name.encode() * 8).decode() for name in ("NEW", "OLD")}
KEY, PARK = 'key = "json:key"', 'on_error = "park"'
SOON = 'retry = { for = "1h", delay = "50ms", max_delay = "100ms" }'
COUNT = '[{ python = "shop:count" }, { python = "shop:fail_while", args.name = "down" }]'
TELL = '[{ python = "shop:tell" }]'
COUNTERS = f"[topics.counted]\n{KEY}\nlanes = 2\n" + flow(
    "counts", "concurrency = 20", SOON, webhook=f"{KEY}\nlanes = 2", steps=COUNT
)


def toml(partner):
    return f"""
[variables]
new = {{ type = "secret", env = "NEW" }}
old = {{ type = "secret", env = "OLD" }}
[readers.billing]
token = "{READER}"
topics = ["imported"]
[topics.told]
[topics.echo]
[topics.imported]
{KEY}
[flows.echoes]
topic = "echo"
{PARK}
steps = [{{ emit.topic = "echo" }}]
[flows.tell_partner]
topic = "imported"
{SOON}
steps = [{{ http = {{ url = "{partner}/hook", sign = ["${{new}}", "${{old}}"] }} }}]
""" + "".join(
        [
            COUNTERS,
            flow("commits", "auto_commit = true", SOON, webhook=KEY, steps=COUNT),
            flow("tells", PARK, steps=TELL),
            flow("unordered", PARK, "concurrency = 2", steps=TELL),
            flow("imports", steps='[{ emit = { topic = "imported", body = "${trigger.json}" } }]'),
        ]
    )


@pytest.fixture(scope="module")
def stack(module_project, partner):
    return with_shop_steps(module_project(toml(partner.url), SIGNERS)).up()


def published(stack, topic):
    """Reads the topic with a plain consumer."""

    async def read():
        async with await nats.connect(stack.nats) as client:
            js, subject = client.jetstream(), f"tidegate.topics.{topic}"
            info = await js.stream_info("TIDEGATE_TRIGGERS", subjects_filter=subject)
            events = await js.subscribe(subject, ordered_consumer=True)
            stored = (info.state.subjects or {}).get(subject, 0)
            return [json.loads((await events.next_msg(5)).data) for _ in range(stored)]

    return asyncio.run(read())


def counts(stack, key):
    return [
        event["data"]["n"] for event in published(stack, "counted") if event["data"]["key"] == key
    ]


def emitted(stack, trigger_id, count=1):
    until(lambda: len(stack.get(f"triggers/{trigger_id}")["emitted"]) >= count)
    return [event["id"] for event in stack.get(f"triggers/{trigger_id}")["emitted"]]


def test_an_event_reaches_a_flow_a_partner_and_subscribers(stack, partner):
    partner.status = 503
    order = stack.send("imports", content=b'{"key": "a",\n "total": 19.90}')
    (event,) = emitted(stack, order)
    until(lambda: partner.requests)
    partner.status = 200
    status = stack.settled(event)
    assert (status["status"], status["topic"], status["causedBy"]) == ("SUCCESS", "imported", order)
    for secret in SIGNERS.values():
        request = partner.requests[-1]
        assert Webhook(secret).verify(request.body, dict(request.headers))["key"] == "a"
    assert request.body == b'{"key":"a","total":19.90}'
    assert len({request.headers["webhook-id"] for request in partner.requests}) == 1

    with Client(stack.url, READER) as reader:
        _, seen = next(reader.events(topics=["imported"], after="0"))
        with pytest.raises(ApiError, match="do not list"):
            next(reader.events(topics=["told"]))
    assert [seen] == published(stack, "imported")
    assert (seen["type"], seen["id"], seen["data"]) == (
        "imported",
        event,
        {"key": "a", "total": 19.9},
    )
    assert f"It emitted {event}" in stack.cli("status", order)
    assert "tidegate.topics.imported" in stack.cli("topics")
    assert "[topics.imported]" in stack.cli("export")


def test_other_services_add_events_and_a_known_id_is_dropped(stack):
    async def over_nats():
        async with await nats.connect(stack.nats) as client:
            reply = await client.request(
                "tidegate.in.told", b"[2]", 10, headers={"Idempotency-Key": "b"}
            )
            return json.loads(reply.data)["triggerId"]

    with Client(stack.url, ADMIN_TOKEN) as client:
        added = [
            client.emit("told", [1], "a"),
            client.emit("told", [1], "a"),
            asyncio.run(over_nats()),
        ]
    assert [bool(one) for one in added] == [True, False, True]
    assert stack.settled(added[0])["status"] == "SUCCESS"
    assert stack.admin("POST", "topics/told", content=b"{").status_code == 400
    teller = stack.send("tells", {"times": 5, "ids": ["a", "c", "b", "c", "d"]})
    ids = emitted(stack, teller, 2)
    assert [event["data"]["n"] for event in published(stack, "told") if event["id"] in ids] == [
        1,
        4,
    ]


def test_many_and_large_events_come_in_their_order(stack):
    many = stack.send("tells", {"times": 3000, "padding": 200})
    large = stack.send("tells", {"padding": 2**20 - 100})
    (event,) = emitted(stack, large)
    told = published(stack, "told")
    assert [e["data"]["n"] for e in told if e.get("causedby") == many] == list(range(3000))
    assert told[-1]["data"] == stack.admin("GET", f"triggers/{event}/payload").json()


@pytest.mark.parametrize(
    ("hook", "script", "error"),
    [
        ("tells", {"topic": "tolt"}, 'there is no topic "tolt"; did you mean "told"?'),
        ("tells", {"padding": 2**20}, 'the event for "told" is too large'),
        ("tells", {"set": True}, "ctx.state is not JSON"),
        ("tells", {"state": {"a": "x" * 300_000}}, "ctx.state is too large"),
        ("unordered", {}, "ctx.state needs a `key`"),
    ],
    ids=range(5),
)
def test_bad_input_fails_by_name_and_nothing_is_emitted_or_saved(stack, hook, script, error):
    failed = stack.send(hook, {"state": {"lost": 1}} | script)
    assert stack.settled(failed)["lastError"].startswith(f"step 1 (shop:tell): {error}")
    emitted(stack, stack.send("tells", {}))
    assert stack.get(f"triggers/{failed}")["emitted"] == []
    assert stack.get("flows/tells/state") == {}


def test_an_endless_chain_is_refused(stack):
    stack.post("topics/echo", json={})
    (last,) = until(lambda: stack.get("triggers", flow="echoes", status="ERROR")["items"], 60)
    assert "more than 100, which is a loop" in last["lastError"]
    assert len(published(stack, "echo")) == 101


@pytest.mark.parametrize("hook", ["counts", "commits"])
def test_a_failed_attempt_neither_counts_nor_emits(stack, hook):
    (stack.folder / "down").touch()
    sent = [stack.send(hook, {"key": hook}) for _ in range(3)]
    until(lambda: len(stack.get(f"triggers/{sent[0]}")["attempts"]) >= 2)
    assert stack.get(f"flows/{hook}/state", key=hook) == {}
    (stack.folder / "down").unlink()
    emitted(stack, sent[-1])
    assert counts(stack, hook) == [1, 2, 3]
    assert stack.get(f"flows/{hook}/state", key=hook) == {"n": 3}


def test_a_state_is_changed_between_its_key_s_cycles(stack):
    (stack.folder / "slow").touch()
    first = stack.send("counts", {"key": 7, "hang": "slow"})
    until(lambda: stack.journal("hanging", id=first))
    with ThreadPoolExecutor() as pool:
        put = pool.submit(stack.admin, "PUT", "flows/counts/state?key=7", json={"n": 100})
        assert stack.admin("PUT", "flows/counts/state?key=8", json={"n": 5}).json() == {"n": 5}
        assert not put.done()
        (stack.folder / "slow").unlink()
        assert put.result().json() == {"n": 100}
    emitted(stack, stack.send("counts", {"key": 7}))
    assert counts(stack, 7) == [1, 101]
    assert json.loads(stack.cli("state", "counts", "--key", "8", "--set", '{"n": 6}')) == {"n": 6}
    assert json.loads(stack.cli("state", "counts", "--key", "8", "--json")) == {"n": 6}
    assert stack.admin("DELETE", "flows/counts/state?key=7").json() == {}
    assert stack.get("flows/counts/state", key="7") == {}
    as_reader = stack.http.get(
        "/api/flows/counts/state", headers={"Authorization": f"Bearer {READER}"}
    )
    assert as_reader.status_code == 403


def test_counts_have_no_gap_and_no_repeat_whatever_is_killed(project):
    stack = with_shop_steps(project('[policies]\ndedupe_window = "1s"\n' + COUNTERS)).up()
    for victim in ("serve runner", "serve queue", "serve runner"):
        for number in range(200):
            last = stack.send("counts", {"key": number % 5})
            if number == 150:
                os.kill(stack.pid(victim), signal.SIGKILL)
        stack.settled(last)
    until(lambda: len(published(stack, "counted")) >= 600)
    assert [counts(stack, key) for key in range(5)] == [list(range(1, 121))] * 5


def test_state_outlasts_retention_new_lanes_and_a_restore(project, tmp_path):
    short = '[policies]\npayload_retention = "1s"\nhistory_retention = "1s"\n'
    stack = with_shop_steps(project(short + COUNTERS)).up()
    sent = [stack.send("counts", {"key": key}) for key in "abc"]
    until(lambda: all(stack.get("flows/counts/state", key=key) for key in "abc"))
    stack.admin("DELETE", "flows/counts/state?key=c")
    until(
        lambda: (
            stack.admin("GET", f"triggers/{sent[-1]}").status_code == 404
            and not published(stack, "counted")
        )
    )
    stack.apply(COUNTERS.replace("lanes = 2", "lanes = 5"))
    stack.cli("backup", tmp_path / "backup.zip")
    emitted(stack, stack.send("counts", {"key": "a"}))
    stack.stop()
    shutil.rmtree(stack.data / "broker")
    stack.cli("restore", tmp_path / "backup.zip")
    stack.up()
    for key in "abc":
        emitted(stack, stack.send("counts", {"key": key}))
    assert [counts(stack, key) for key in "abc"] == [[2], [2], [1]]


def test_events_that_are_posted_at_once_are_each_added_once(stack):
    def post(number):
        headers = {
            "Authorization": f"Bearer {ADMIN_TOKEN}",
            "Idempotency-Key": f"at once {number // 2}",
        }
        reply = stack.http.post("/api/topics/told", json={"once": number // 2}, headers=headers)
        return reply.raise_for_status().json()["triggerId"]

    with ThreadPoolExecutor(20) as pool:
        added = list(filter(None, pool.map(post, range(60))))
    copies = {e["id"]: e["data"]["once"] for e in published(stack, "told") if "once" in e["data"]}
    assert (sorted(copies), sorted(copies.values())) == (sorted(added), list(range(30)))


def test_the_command_adds_an_event_and_the_client_reads_from_the_oldest(stack):
    said = [stack.cli("emit", "told", '{"total": 19.90}', "--id", "by hand") for _ in range(2)]
    assert "added before" in said[1]
    added = said[0].split()[-1]
    assert stack.admin("GET", f"triggers/{added}/payload").content == b'{"total":19.90}'
    with Client(stack.url, ADMIN_TOKEN) as client:
        _, oldest = next(iter(client.events(topics="told", after=0)))
    assert oldest["id"] == published(stack, "told")[0]["id"]


def test_a_flow_with_state_gets_no_new_name_or_key_by_accident(stack, partner):
    stack.settled(stack.send("tells", {"state": {"cursor": 7}, "times": 0}))
    renamed = toml(partner.url).replace("[flows.tells]", "[flows.says]")
    for flags in ([], ["--discard-waiting"]):
        assert '"tells" has saved `ctx.state`' in stack.apply(renamed, *flags, ok=False)
    stack.apply(renamed, "--force", "--discard-waiting", "--dry-run")
    hook = 'path = "tells"\n'
    rekeyed = toml(partner.url).replace(hook, f"{hook}{KEY}\n")
    assert "its old `key`" in stack.apply(rekeyed, ok=False)
    stack.write(toml(partner.url))
    assert stack.get("flows/tells/state")["cursor"] == 7


def test_the_api_deletes_a_flow_with_state_only_by_force(project):
    tells = flow("tells", steps='[{ python = "shop:tell" }]')
    stack = with_shop_steps(project(f"[topics.told]\n{tells}")).up()
    stack.settled(stack.send("tells", {"state": {"cursor": 7}, "times": 0}))
    until(lambda: not stack.get("runs", flow="tells", status="RUNNING")["items"])
    assert "`ctx.state`" in stack.admin("DELETE", "flows/tells?discardWaiting=true").text
    assert stack.admin("DELETE", "flows/tells?force=true").status_code == 204


def test_what_a_cycle_emits_while_its_topic_is_removed_is_asked_about_and_never_lost(project):
    counts_only = flow("counts", webhook=KEY, steps=COUNT)
    topic = '[topics.counted]\nlabels.key = "json:key"\n'
    taker = '[flows.takes]\ntopic = "counted"\nsteps = [{ python = "shop:mark" }]\n'
    stack = with_shop_steps(project(counts_only + topic + taker)).up()
    (stack.folder / "slow").touch()
    cause = stack.send("counts", {"key": "late", "hang": "slow"})
    until(lambda: stack.journal("hanging", id=cause))
    assert 'may emit to topic "counted"' in stack.apply(counts_only, ok=False)
    stack.apply(counts_only, "--force")
    (stack.folder / "slow").unlink()

    (event,) = emitted(stack, cause)
    status = stack.settled(event)
    assert (status["status"], status["reason"]) == ("SKIPPED", "its topic was removed")
    assert stack.admin("GET", f"triggers/{event}/payload").json() == {"key": "late", "n": 1}
    assert counts(stack, "late") == [1]
    for wanted in ({"status": "SKIPPED"}, {"label": "key:late"}):
        assert [item["id"] for item in stack.get("triggers", **wanted)["items"]] == [event]
    assert stack.post("triggers/erase", json={"ids": [event]})["count"] == 1
    assert counts(stack, "late") == []


def test_a_state_that_is_put_keeps_its_digits(stack):
    given = b'{"price":19.90,"long":0.12345678901234567890123,"id":%d,"half":0.5}' % 10**30
    assert stack.admin("PUT", "flows/counts/state?key=digits", content=given).content == given
    assert stack.admin("GET", "flows/counts/state?key=digits").content == given
    for bad in (b"{", b"[1.5]", b'{"a":1e99999999999999999999}', b"[" * 5000, b"\xff"):
        assert stack.admin("PUT", "flows/counts/state?key=digits", content=bad).status_code == 400
