import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import nats
import pytest

from tests.harness.brokers import stored_events
from tests.harness.receiver import receiver
from tests.harness.stack import DESCRIBE, url_flow
from tests.harness.waiting import until
from tidegate.model import cloudevents, subjects
from tidegate.model.events import TriggerReceived

REDIRECT = 'mode = "redirect", success_url = "https://shop.test/danke/ü?run=${runId}"'
VALUES = """
variables.count = { type = "number", default = 1, public = true }
variables.urgent = { type = "boolean", public = true }
variables.sheet = { type = "file", public = true }
variables.note = { default = "stored", public = true }
variables.private = { default = "stored" }
variables.key = { type = "secret", env = "KEY" }
"""
TOML = "".join(
    [
        '[variables]\ntoken = { type = "secret", env = "URL_TOKEN" }\n',
        *map(url_flow, ("plain", "busy", "inactive", "delayed", "cancelled")),
        url_flow("guarded", trigger='token = "${token}"'),
        url_flow("queues", trigger='when_busy = "queue", methods = ["post"]'),
        url_flow("off", trigger='mode = "off"'),
        url_flow("browser", trigger=f'{REDIRECT}, error_url = "/sorry", token = "${{token}}"'),
        url_flow("values", VALUES, steps=DESCRIBE),
        url_flow("needs", "variables.sku = { required = true, public = true }"),
        url_flow("times", "initial_last_runtime = 2026-01-01T00:00:00Z", steps=DESCRIBE),
        url_flow(
            "steered",
            'variables.host = { default = "127.0.0.1:1", public = true }',
            steps='[{ http = { url = "http://${host}/" } }]',
        ),
        '[flows.random]\nsteps = [{ python = "scripted:step" }]\nurl_trigger = { token = "one" }\n',
    ]
)


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(TOML, {"URL_TOKEN": "url-token-1234", "KEY": "key-5678abcd"}).up()


def poll(stack, url_id, run_id, **more):
    stack.settled(run_id)
    return stack.call(url_id, "GET", action="status", runId=run_id, **more).json()


def stored(stack):
    return len(stored_events(stack.nats, "TIDEGATE_TRIGGERS"))


@pytest.mark.parametrize("path", ["/api/flow/v1", "/studio/api/flow/v1"])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_call_starts_one_run_whose_status_can_be_polled(stack, path, method):
    reply = stack.http.request(method, f"{path}?id=guarded&t=url-token-1234")
    run_id = reply.json()["runId"]
    assert reply.json() == {"runId": run_id, "status": "QUEUED"}
    address = f"{path}?id=guarded&action=status&runId={run_id}"
    until(lambda: stack.http.get(address).json()["status"] == "SUCCESS")
    status = stack.http.get(address).json()
    assert set(status) == {"runId", "status", "log"}
    assert set(status["log"][0]) == {"time", "level", "message"}


def test_only_the_token_shows_what_steps_wrote_and_a_failure_deactivates_nothing(stack):
    token = {"t": "url-token-1234"}
    run_id = stack.called("guarded", json={"do": "fail", "text": "customer 4711"}, **token)
    assert poll(stack, "guarded", run_id)["status"] == "ERROR"
    assert "4711" not in str(poll(stack, "guarded", run_id))
    assert "4711" not in str(poll(stack, "guarded", run_id, t=""))
    assert "4711" in str(poll(stack, "guarded", run_id, **token))
    assert stack.get("flows/guarded")["active"]
    assert poll(stack, "guarded", stack.called("guarded", **token))["status"] == "SUCCESS"


def test_every_other_final_status_is_reported_as_error(stack):
    run_id = stack.called("cancelled", json={"do": "hang"})
    stack.post(f"runs/{stack.running(run_id)}/cancel")
    status = poll(stack, "cancelled", run_id)
    assert (status["status"], status["log"][-1]["message"]) == ("ERROR", "Cycle ended CANCELLED")


def test_refusals_name_their_cause_and_store_nothing(stack):
    other = stack.called("plain")
    stack.post("flows/inactive/deactivate")
    broken = {
        "content": b"--b\r\nno end",
        "headers": {"Content-Type": "multipart/form-data; boundary=b"},
    }
    before = stored(stack)
    for status, cause, url_id, options in [
        (400, "id: is missing", "", {}),
        (400, "action", "plain", {"action": "stop"}),
        (400, "runId", "plain", {"action": "status"}),
        *((400, "delayMinutes", "plain", {"delayMinutes": d}) for d in ("-1", "1441", "1.5", "x")),
        (400, "overrideLastRuntime", "plain", {"overrideLastRuntime": "maybe"}),
        (400, "count: must be a number", "values", {"count": "1,5"}),
        (400, "count: must be a number", "values", {"count": "NaN"}),
        (400, "urgent: must be true or false", "values", {"data": {"urgent": "vielleicht"}}),
        (400, "sheet: must be an uploaded file", "values", {"sheet": "tidegate.toml"}),
        (400, "note: is a file", "values", {"files": {"note": b"x"}}),
        (400, "note: holds the token or a secret", "values", {"note": "key-5678abcd"}),
        (400, "multipart body is broken", "plain", broken),
        (400, "sku: is required", "needs", {}),
        (401, "missing", "guarded", {}),
        (401, "wrong", "guarded", {"t": "nope"}),
        (401, "wrong", "guarded", {"t": "nope", "action": "status", "runId": other}),
        (404, "no URL trigger", "nope", {}),
        (404, "no URL trigger", "off", {}),
        (404, "no such runId", "guarded", {"action": "status", "runId": other}),
        (404, "no such runId", "plain", {"action": "status", "runId": "nope"}),
        (405, "POST", "queues", {"method": "GET"}),
        (409, "inactive", "inactive", {}),
        (413, "max_body", "plain", {"content": b"x" * (32 * 2**20 + 1)}),
    ]:
        reply = stack.call(url_id, **options)
        assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), reply.text
    assert stored(stack) == before


def test_of_50_calls_on_two_gateways_one_wins_and_the_call_after_a_final_status_succeeds(stack):
    other = stack.second_gateway()
    hold = stack.folder / "hold"
    for _ in range(3):
        hold.touch()
        script = {"do": "hang", "while": "hold"}
        with ThreadPoolExecutor(50) as threads:
            calls = [threads.submit(g.call, "busy", json=script) for g in [stack, other] * 25]
        replies = [call.result() for call in calls]
        assert Counter(reply.status_code for reply in replies) == {200: 1, 403: 49}
        hold.unlink()
        stack.settled(next(reply.json()["runId"] for reply in replies if reply.is_success))
    for first, second in [(stack, other), (other, stack)] * 10:
        assert second.settled(first.called("busy"))["status"] == "SUCCESS"


def test_with_when_busy_queue_calls_wait_in_order_and_each_is_a_run(stack):
    stack.post("flows/queues/deactivate")
    ids = [stack.called("queues") for _ in range(5)]
    manual = stack.post("flows/queues/runs")["triggerId"]
    assert stack.settled(manual)["status"] == "SUCCESS"
    assert stack.get("flows/queues")["waiting"] == 5
    stack.post("flows/queues/activate")
    stack.settled(ids[-1])
    assert [start["id"] for start in stack.journal("start", flow="queues")] == [manual, *ids]
    assert [run["cycles"] for run in stack.get("runs", flow="queues")["items"]] == [1] * 6


def test_redirect_mode_goes_to_the_operators_addresses_only(stack):
    replies = [stack.call("browser", t="url-token-1234", success_url="//evil.test") for _ in "ab"]
    for reply in replies:
        target, _, run_id = reply.headers["Location"].partition("?run=")
        assert (reply.status_code, target) == (303, "https://shop.test/danke/%C3%BC")
        assert poll(stack, "browser", run_id)["status"] == "SUCCESS"
    refused = stack.call("browser", t="wrong")
    assert (refused.status_code, refused.headers["Location"]) == (303, "/sorry")


def test_parameters_override_public_variables_for_one_trigger(stack):
    form = {"count": "99", "urgent": "on", "private": "x", "key": "x", "note": "${key}"}
    seen = stack.seen(stack.called("values", count="19.90", data=form))["variables"]
    stored_values = {"sheet": None, "private": "stored", "key": "key-5678abcd"}
    assert seen == {"count": "19.90", "urgent": True, "note": "${key}", **stored_values}
    seen = stack.seen(stack.called("values", count=""))["variables"]
    assert seen == {"count": 1, "urgent": None, "note": "stored", **stored_values}


def test_a_caller_cannot_steer_an_http_step_to_loopback(stack):
    with receiver() as server:
        run_id = stack.called("steered", host=f"127.0.0.1:{server.server_port}")
        assert "private" in stack.settled(run_id)["lastError"]
        assert not server.requests


def test_the_run_time_properties_move_only_when_asked(stack):
    def props(**controls):
        trigger = stack.settled(stack.called("times", **controls))
        seen = stack.seen(trigger["id"])["props"]
        times = (trigger["receivedAt"], seen["prop_lastruntime"], seen["prop_actualruntime"])
        return map(datetime.fromisoformat, times)

    received, last, actual = props()
    assert (last, actual > received) == (datetime(2026, 1, 1, tzinfo=UTC), True)
    received, still, actual = props(overrideActualRuntime="true")
    assert (still, actual) == (last, received)
    _, still, moved = props(overrideLastRuntime="true")
    assert still == last
    assert (
        list(props())[1] == moved == datetime.fromisoformat(stack.get("flows/times")["lastRuntime"])
    )


def test_a_delayed_call_is_scheduled_and_holds_up_nothing(stack):
    reply = stack.call("delayed", delayMinutes=90).json()
    trigger = stack.get(f"triggers/{reply['runId']}")
    assert reply["status"] == trigger["status"] == "SCHEDULED"
    due, received = (datetime.fromisoformat(trigger[key]) for key in ("dueAt", "receivedAt"))
    assert due - received == timedelta(minutes=90)
    assert stack.settled(stack.called("delayed", delayMinutes=0))["status"] == "SUCCESS"
    assert stack.get("flows/delayed")["counts"]["SCHEDULED"] == 1
    assert [t["id"] for t in stack.get("triggers", status="SCHEDULED")["items"]] == [trigger["id"]]
    assert stack.admin("DELETE", "flows/delayed").status_code == 409
    assert stack.admin("DELETE", "flows/delayed?discardWaiting=true").status_code == 204
    assert stack.get(f"triggers/{trigger['id']}")["status"] == "SKIPPED"


def test_a_token_is_rotated_without_changing_the_id(stack):
    url = stack.get("flows/random")["url"]
    assert httpx.get(f"{url}&t=one", trust_env=False).status_code == 200
    stack.apply(TOML.replace('token = "one"', 'token = "two", when_busy = "queue"'))
    codes = [httpx.get(f"{url}&t={t}", trust_env=False).status_code for t in ("one", "two")]
    assert codes == [401, 200]


def test_delayed_triggers_are_released_once_by_two_schedulers_and_across_a_restart(project, broker):
    stack = project(url_flow("later"))
    stack.serve_all(broker, services=("gateway", "runner"))
    applied = stored_events(broker.url, "TIDEGATE_DEFINITIONS")[0]["data"]["flows"]["later"]

    async def delay(seconds):
        """The shortest delay over HTTP is a minute."""
        client, now = await nats.connect(broker.url), datetime.now(UTC)
        for n, wait in enumerate(seconds):
            event = TriggerReceived(f"t{n}", "url", now, 1, due_at=now + timedelta(seconds=wait))
            subject = f"{subjects.delayed(applied['id'])}.t{n}"
            await client.jetstream().publish(subject, cloudevents.encode(event, "test"))
        await client.close()

    began = time.time()
    asyncio.run(delay([0, *(4 + n / 10 for n in range(20))]))
    schedulers = [stack.serve("scheduler", broker) for _ in "ab"]
    assert stack.settled("t0")["status"] == "SUCCESS"
    broker.kill()
    assert (reply := stack.call("later")).status_code == 500
    assert reply.headers["Retry-After"] == "30"
    broker.start()
    assert stack.settled("t10")["status"] == "SUCCESS"
    schedulers[0].kill()
    assert stack.settled("t20")["status"] == "SUCCESS"
    released = stored_events(broker.url, "TIDEGATE_TRIGGERS", "RunDue")
    assert sorted(e["data"]["triggerId"] for e in released) == sorted(f"t{n}" for n in range(21))
    assert min(start["time"] for start in stack.journal("start")[1:]) >= began + 4
    assert {s: n for s, n in stack.get("flows/later")["counts"].items() if n} == {"SUCCESS": 21}
