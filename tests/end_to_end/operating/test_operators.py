"""Operators who repeat themselves, edit at the same time or sign out, on two gateways."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import nats
import pytest

from tests.harness.stack import ADMIN_TOKEN, DESCRIBE, flow, url_flow
from tests.harness.waiting import until
from tidegate.client import ApiError, Client
from tidegate.model import subjects
from tidegate.store import streams

PROJECT = (
    url_flow("report", "variables.n = { type = 'number', default = 0 }", steps=DESCRIBE)
    + url_flow("nightly", 'schedule = { cron = "0 3 1 1 *" }', steps=DESCRIBE)
    + url_flow("edited", steps=DESCRIBE)
    + flow("guarded").replace("public = true", 'token = "the-first-token"')
    + flow("pair")
    + '[flows.pair_too]\nwebhook = "pair"\nsteps = [{ python = "scripted:step" }]\n'
)
YEARS = {"from": "2020-01-01", "to": "2022-06-01"}


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(PROJECT).up("--workers", 4)


@pytest.fixture(scope="module")
def other(stack):
    return stack.second_gateway()


def ask(gateway, method, path, headers, **options):
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}", **headers}
    return gateway.http.request(method, f"/api/{path}", headers=headers, **options)


def keyed(gateway, path, key, body=None):
    return ask(gateway, "POST", path, {"Idempotency-Key": key}, json=body)


def one_answer(gateways, path, key, body=None):
    """Of repeats at the same moment, and of one after them."""
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda gateway: keyed(gateway, path, key, body), gateways * 2))
    replies.append(keyed(gateways[0], path, key, body))
    assert all(reply.is_success for reply in replies), [reply.text for reply in replies]
    (answer,) = {reply.text for reply in replies}
    return json.loads(answer)


def count(stack, name):
    return len(stack.get("triggers", flow=name)["items"])


def test_repeats_of_a_start_a_replay_and_a_backfill_get_the_first_answer(stack, other):
    before, both = (count(stack, "report"), count(stack, "nightly")), [stack, other]
    started = one_answer(both, "flows/report/runs", "a", {"variables": {"n": 1}})["triggerId"]
    assert stack.seen(started)["variables"]["n"] == 1
    assert one_answer(both, "triggers/replay", "a", {"ids": [started]})["count"] == 1
    assert len(one_answer(both, "flows/nightly/backfill", "a", YEARS)["triggerIds"]) == 3
    assert (count(stack, "report"), count(stack, "nightly")) == (before[0] + 2, before[1] + 3)


def test_a_key_belongs_to_one_request_that_was_carried_out(stack):
    path = "flows/nightly/backfill"
    assert keyed(stack, path, "b", {"from": "2999-01-01", "to": "2999-01-02"}).status_code == 400
    assert keyed(stack, path, "b", YEARS).status_code == 202
    assert keyed(stack, path, "b", YEARS | {"to": "2023-01-01"}).status_code == 422
    assert keyed(stack, path, "b" * 256, YEARS).status_code == 400


def test_the_client_and_the_command_take_a_key(stack):
    with Client(stack.url, ADMIN_TOKEN) as client:
        first = client.start("report", {"n": "2"}, idempotency_key="größe")
        with pytest.raises(ApiError, match="different request"):
            client.start("report", {"n": "3"}, idempotency_key="größe")
    stack.settled(first)
    said = stack.cli("run", "report", "--set", "n=2", "--idempotency-key", "größe")
    assert said == f"Trigger {first} is SUCCESS\n"


def on_broker(stack, act):
    async def connected():
        async with await nats.connect(stack.nats) as client:
            return await act(client.jetstream())

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, connected()).result()


async def kept_requests(js):
    info = await js.stream_info(
        streams.SHARED_VALUES, subjects_filter=subjects.shared_value("requests", "*")
    )
    return [
        await js.get_last_msg(streams.SHARED_VALUES, subject) for subject in info.state.subjects
    ]


def test_a_repeat_does_nothing_twice_after_a_gateway_died_before_it_kept_the_answer(stack):
    done = stack.settled(stack.post("flows/report/runs")["triggerId"])["id"]
    requests = [
        ("flows/report/runs", "c", {}),
        ("flows/nightly/backfill", "c", YEARS),
        ("triggers/replay", "c", {"ids": [done], "again": True}),
        ("webhooks/guarded/token", "c"),
    ]
    answers = [keyed(stack, *request).json() for request in requests]
    counts = (count(stack, "report"), count(stack, "nightly"))

    async def forget_answers(js):
        for message in await kept_requests(js):
            kept = json.loads(message.data or "{}") | {"answered": False, "answer": ""}
            await js.publish(message.subject, message.data and json.dumps(kept).encode())

    on_broker(stack, forget_answers)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda request: keyed(stack, *request).json(), requests)) == answers
    assert (count(stack, "report"), count(stack, "nightly")) == counts


def test_a_repeated_rotation_gives_the_same_token_without_keeping_or_reviving_it(stack, other):
    path = "webhooks/guarded/token"
    token = one_answer([stack, other], path, "d")["token"]
    assert stack.send("guarded", params={"t": token})
    assert not any(token.encode() in (m.data or b"") for m in on_broker(stack, kept_requests))
    stack.post(path)
    assert keyed(stack, path, "d").json()["token"] == token
    assert stack.http.post("/hooks/guarded", params={"t": token}).status_code == 401


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
@pytest.mark.parametrize("path", ["flows/edited", "flows/edited/schedule"])
def test_a_stale_edit_is_refused(stack, other, method, path):
    definition = {"steps": [{"python": "scripted:describe"}]}
    assert stack.admin("PUT", "flows/edited", json=definition).is_success
    body = {"every": "5h"} if path.endswith("schedule") else definition
    stale = stack.admin("GET", path).headers["etag"]
    assert other.admin("PUT", "flows/edited/schedule", json={"every": "9h"}).is_success
    assert ask(stack, method, path, {"If-Match": stale}, json=body).status_code == 412
    assert stack.get("flows/edited/schedule")["every"] == "9h"
    fresh = other.admin("GET", path).headers["etag"]
    assert ask(stack, method, path, {"If-Match": f"{stale}, W/{fresh}"}, json=body).is_success


def test_of_edits_from_the_same_reading_one_wins_and_none_revives_a_removed_flow(stack, other):
    definition = {"steps": [{"python": "scripted:describe"}]}
    tag = {"If-Match": stack.admin("PUT", "flows/brief", json=definition).headers["etag"]}

    def edit(gateway, hours):
        return ask(gateway, "PUT", "flows/brief/schedule", tag, json={"every": f"{hours}h"})

    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(edit, [stack, other] * 2, (5, 6, 7, 8))
    assert sorted(reply.status_code for reply in replies) == [200, 412, 412, 412]
    assert stack.admin("DELETE", "flows/brief").is_success
    assert ask(stack, "PUT", "flows/brief", tag, json=definition).status_code == 412


def test_cancelling_a_trigger_that_two_flows_run_needs_a_flow(stack):
    (stack.folder / "slow").touch()
    trigger = stack.send("pair", {"do": "hang", "while": "slow"})
    until(lambda: len(stack.journal("start", id=trigger)) == 2)
    assert "--flow pair or --flow pair_too" in stack.cli("cancel", trigger, ok=False)
    stack.cli("cancel", trigger, "--flow", "pair_too")
    (stack.folder / "slow").unlink()
    ended = {run["flow"]: run["status"] for run in stack.settled(trigger)["runs"]}
    assert ended == {"pair": "SUCCESS", "pair_too": "CANCELLED"}


def new_session(gateway):
    """The headers that a signed-in page sends."""
    reply = httpx.post(f"{gateway.url}/sign-in", data={"token": ADMIN_TOKEN}, trust_env=False)
    cookie = {"Cookie": reply.headers["set-cookie"].partition(";")[0]}
    page = gateway.http.get("/flows", headers=cookie).text
    return cookie | {"X-CSRF-Token": re.search(r'"csrf" content="(\w+)', page)[1]}


def test_signing_out_ends_that_session_and_its_feed_on_every_gateway(stack, other):
    ended, kept = new_session(stack), new_session(stack)
    # Sooner than the feed's own sign of life.
    with other.http.stream("GET", "/api/events", headers=ended, timeout=8) as feed:
        lines = feed.iter_lines()
        assert next(lines).startswith("id: ")
        assert stack.http.post("/sign-out", headers=ended).status_code == 204
        assert other.http.get("/api/flows", headers=ended).status_code == 401
        stack.post("flows/report/deactivate")
        assert not any("FlowDeactivated" in line for line in lines)
    for gateway in (stack, other, stack.second_gateway()):
        assert gateway.http.get("/api/flows", headers=ended).status_code == 401
        assert gateway.http.get("/flows", headers=ended).status_code == 303
        assert gateway.http.get("/api/flows", headers=kept).status_code == 200


def test_without_the_broker_sessions_stay_as_they_were(project, broker):
    stack = project(flow("orders"))
    stack.serve_all(broker, services=("gateway",))
    ended, kept = new_session(stack), new_session(stack)
    assert stack.http.post("/sign-out", headers=ended).status_code == 204
    broker.close()
    assert stack.http.get("/flows", headers=ended).status_code == 303
    refused = stack.http.post("/sign-out", headers=kept)
    assert (refused.status_code, "not signed out" in refused.json()["detail"]) == (503, True)
    assert stack.http.get("/flows", headers=kept).status_code == 200
