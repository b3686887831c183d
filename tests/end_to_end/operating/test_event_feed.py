"""Server-sent events, `tail` and readers' tokens."""

import asyncio
import base64
import contextlib
import json
import re
import signal
import socket

import jsonschema
import nats
import pytest

from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until
from tidegate.client import Client
from tidegate.model import json_schemas
from tidegate_gateway.access.roles import WITHHELD
from tidegate_gateway.feed.event_feed import MAX_READERS

OF_ALL, OF_ONE = "token-of-the-auditor", "token-of-the-partner"
BODY = {"do": "fail", "card": "private-body"}
FLOWS = (
    flow("mine", 'description = "private-definition"', 'on_error = "park"')
    + flow("theirs")
    + flow("stops", 'on_failure = "alarm"')
    + '[flows.alarm]\nsteps = [{ command = ["true"] }]\n'
    + '[variables.rotating]\ntype = "secret"\nfile = "token"\n'
    + '[readers.rotating]\ntoken = "${rotating}"\n'
    + f'[readers.auditor]\ntoken = "{OF_ALL}"\n'
)
PROJECT = FLOWS + f'[readers.partner]\ntoken = "{OF_ONE}"\nflows = ["mine"]\n'
FOR_READERS = {
    "/healthz",
    "/readyz",
    "/api/events",
    "/api/flows",
    "/api/flows/{name}",
    "/api/runs",
    "/api/runs/{run_id}",
    "/api/triggers",
    "/api/triggers/{trigger_id}",
}


@pytest.fixture(scope="module")
def stack(module_project):
    stack = module_project(PROJECT)
    (stack.folder / "token").write_text("the-first-token")
    stack.up()
    stack.theirs = stack.send("theirs")
    stack.settled(stack.theirs)
    stack.talked = stack.send("mine", {"do": "print", "text": "private-output"})
    stack.parked = stack.send(
        "mine", BODY, headers={"X-Card": "private-header"}, params={"q": "private-query"}
    )
    stack.settled(stack.parked)
    return stack


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def opened(stack, token=ADMIN_TOKEN, after=None, **filters):
    headers = bearer(token) | ({"Last-Event-ID": after} if after else {})
    return stack.http.stream("GET", "/api/events", params=filters, headers=headers)


def parsed(reply):
    assert reply.status_code == 200
    assert reply.headers["Content-Type"].startswith("text/event-stream")
    frame = {}
    for line in reply.iter_lines():
        name, _, value = line.partition(": ")
        frame[name] = value
        if name == "data":
            event = json.loads(frame["data"])
            assert event["type"] == frame["event"]
            yield event | {"position": frame["id"]}


def up_to(events, trigger_id):
    """As far as the end of the run that took this trigger."""
    found = []
    for event in events:
        found.append(event)
        if event["type"] == "RunFinished" and trigger_id in json.dumps(event["data"]["triggers"]):
            return found
    raise AssertionError("the feed ended")


def history(stack, token=ADMIN_TOKEN, after="0", last=None, **filters):
    if last is None:
        stack.settled(last := stack.send("mine"))
    with opened(stack, token, after, **filters) as reply:
        return up_to(parsed(reply), last)


def kinds(events):
    return {event["type"] for event in events}


def test_a_new_reader_gets_what_happens_from_then_on(stack):
    with opened(stack) as reply:
        trigger = stack.send("theirs")
        events = up_to(parsed(reply), trigger)
    assert {"TriggerReceived", "RunStarted", "RunFinished"} <= kinds(events)
    assert stack.theirs not in json.dumps(events)


def test_filters_by_flow_and_type(stack):
    events = history(stack, flow="mine")
    assert {"TriggerReceived", "RunFinished", "OutputLogged"} <= kinds(events)
    assert "theirs" not in json.dumps(events)
    assert kinds(history(stack, type="RunStarted,RunFinished")) == {"RunStarted", "RunFinished"}


def test_resuming_misses_nothing_and_repeats_nothing(stack):
    # Enough output for several batches.
    stack.send("mine", {"do": "print", "text": "x" * 10_000, "times": 60})
    stack.settled(last := stack.send("mine"))
    events = history(stack, last=last)
    assert events[0]["type"] == "DefinitionsChanged"
    assert len({event["id"] for event in events}) == len(events)
    assert json.dumps(events).count("x" * 10_000) == 60
    for cut in (0, len(events) // 2, len(events) - 2):
        assert history(stack, after=events[cut]["position"], last=last) == events[cut + 1 :]


@pytest.mark.parametrize(
    ("asked", "status", "cause"),
    [
        ({"type": "RunFinishd"}, 400, 'did you mean "RunFinished"'),
        ({"after": "soon"}, 400, "Last-Event-ID"),
        ({"after": "1-1-999999"}, 410, "purged"),
        ({"token": "wrong"}, 401, "token"),
    ],
)
def test_refusals(stack, asked, status, cause):
    with opened(stack, **asked) as reply:
        assert reply.status_code == status
        assert cause in json.loads(reply.read())["detail"]


def test_the_feed_holds_nothing_that_a_sender_sent(stack):
    events = history(stack)
    assert {"TriggerReceived", "TriggerParked"} <= kinds(events)
    body = base64.b64encode(stack.admin("GET", f"triggers/{stack.parked}/payload").content)
    for private in (body.decode(), "private-body", "private-header", "private-query"):
        assert private not in json.dumps(events)


def test_readers_get_no_definitions_or_output_and_only_their_flows(stack):
    everything, limited = history(stack, OF_ALL), history(stack, OF_ONE)
    assert stack.theirs in json.dumps(everything) and stack.parked in json.dumps(limited)
    assert "private-" not in json.dumps(everything + limited)
    assert "theirs" not in json.dumps(limited)

    run = stack.get(f"triggers/{stack.theirs}")["runs"][0]["runId"]
    for route in ("flows/theirs", f"triggers/{stack.theirs}", f"runs/{run}"):
        assert stack.http.get(f"/api/{route}", headers=bearer(OF_ALL)).status_code == 200
        assert stack.http.get(f"/api/{route}", headers=bearer(OF_ONE)).status_code == 404
    for route in ("flows", "triggers", "runs"):
        for query in ("", "?flow=theirs", "?webhook=theirs"):
            reply = stack.http.get(f"/api/{route}{query}", headers=bearer(OF_ONE))
            assert reply.status_code == 200 and "theirs" not in reply.text


@pytest.mark.parametrize(("token", "more"), [(OF_ONE, set()), (OF_ALL, {"/api/usage", "/metrics"})])
def test_a_reader_reaches_no_body_definition_log_or_write(stack, token, more):
    run = stack.get(f"triggers/{stack.talked}")["runs"][0]["runId"]
    values = {"trigger_id": stack.talked, "run_id": run}
    assert "private-output" in json.dumps(stack.get(f"runs/{run}"))
    routes = [(m, p) for p, methods in stack.get("openapi.json")["paths"].items() for m in methods]
    assert len(routes) > 20
    for method, route in (*routes, ("get", "/"), ("get", f"/runs/{run}"), ("get", "/metrics")):
        path = re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], "mine"), route)
        with stack.http.stream(method, path, headers=bearer(token)) as reply:
            allowed = method == "get" and route in FOR_READERS | more
            assert reply.status_code == (200 if allowed else 403), (method, route)
            assert route == "/api/events" or b"private-" not in reply.read(), route


def test_tail_prints_events_until_it_is_interrupted(stack):
    readable = stack.start("tail", "mine", "--after", "0")
    as_json = stack.start("tail", "--json", "--type", "TriggerParked", "--after", "0")
    until(lambda: "mine | private-output" in stack.output() and '{"spec' in stack.output())
    until(lambda: " RunFinished flow=mine" in stack.output())
    for process in (readable, as_json):
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 0
    assert "flow=theirs" not in stack.output()
    assert re.search(r"Resume with --after \d+-\d+-\d+", stack.output())
    (line,) = re.findall(r'\{"spec.*', stack.output())
    assert json.loads(line)["data"]["outcome"]["id"] == stack.parked


def test_readers_learn_of_a_failure_but_not_its_message(stack):
    script = {"do": "fail", "text": "card (4111): failed: private-error\nprivate-error"}
    triggers = [stack.send(hook, script) for hook in ("mine", "stops", "stops")]
    runs = [stack.settled(trigger)["runs"][0]["runId"] for trigger in triggers][:2]
    until(lambda: "flow_deactivated" in stack.output())
    for route in (
        *("flows", "flows/stops", "triggers", "runs"),
        *(f"triggers/{trigger}" for trigger in triggers),
        *(f"runs/{run}" for run in runs),
    ):
        assert "private-error" in json.dumps(stack.get(route)), route
        reply = stack.http.get(f"/api/{route}", headers=bearer(OF_ALL))
        assert reply.status_code == 200 and "4111)" not in reply.text, route
        assert "private-" not in reply.text, route
    run = stack.http.get(f"/api/runs/{runs[0]}", headers=bearer(OF_ONE)).json()
    assert (run["status"], run["error"]) == ("ERROR", WITHHELD)

    events = history(stack, OF_ALL)
    assert {"FlowDeactivated", "TriggerParked", "LaneRestated"} <= kinds(events)
    assert "private-" not in json.dumps(events) and "scripted:step" not in json.dumps(events)
    assert "private-error" in json.dumps(history(stack))
    validator = jsonschema.Draft202012Validator(json_schemas.events())
    for event in {event["type"]: event for event in events}.values():
        validator.validate(event)


def test_the_client_reads_output_with_unicode_line_breaks(stack):
    text = "one\u2028two\x85three"
    position = history(stack)[-1]["position"]
    stack.settled(stack.send("mine", {"do": "print", "text": text}))
    with Client(stack.url, ADMIN_TOKEN) as client:
        _, event = next(client.events(types=["OutputLogged"], after=position))
    assert event["data"]["lines"][0]["message"] == text


def test_rotating_a_secret_file_ends_the_feed_of_the_old_token(stack):
    def status(token):
        return stack.http.get("/api/flows", headers=bearer(token)).status_code

    with opened(stack, "the-first-token") as reply, opened(stack, OF_ALL) as other:
        (stack.folder / "token").write_text("the-second-token")
        until(lambda: status("the-second-token") == 200)
        trigger = stack.send("mine")
        assert next(parsed(reply), None) is None
        assert up_to(parsed(other), trigger)


def test_removing_a_reader_ends_its_feed(stack):
    with opened(stack, OF_ONE) as reply:
        stack.apply(FLOWS)
        stack.send("mine")
        assert list(parsed(reply)) == []
    with opened(stack, OF_ONE) as reply:
        assert reply.status_code == 401


def test_a_purged_position_answers_410_and_the_start_is_what_is_left(stack):
    first, *_, last = history(stack, type="RunFinished")

    async def purge():
        async with await nats.connect(stack.nats) as client:
            kept = int(last["position"].rpartition("-")[2])
            await client.jetstream().purge_stream("TIDEGATE_RUNS", seq=kept)

    asyncio.run(purge())
    with opened(stack, after=first["position"], type="RunFinished") as reply:
        assert reply.status_code == 410
    assert history(stack, type="RunFinished")[0]["id"] == last["id"]


def test_stalled_readers_hold_small_chunks_and_a_place_until_they_go(stack):
    def connect(kind):
        reader = sockets.enter_context(socket.socket())
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.settimeout(20)
        reader.connect(("127.0.0.1", stack.port))
        head = f"GET /api/events?type={kind} HTTP/1.1\r\nAuthorization: Bearer {ADMIN_TOKEN}"
        reader.sendall(f"{head}\r\nHost: here\r\n\r\n".encode())
        return reader if b" 200 " in reader.recv(16) else None

    def status():
        with opened(stack) as reply:
            return reply.status_code

    with contextlib.ExitStack() as sockets:
        stalled, slow = connect("OutputLogged"), connect("OutputLogged")
        with opened(stack, type="RunFinished") as reply:
            # More than the kernel's and the server's buffers take.
            for _ in range(6):
                last = stack.send("mine", {"do": "print", "text": "x" * 10_000, "times": 90})
            assert up_to(parsed(reply), last)
        for _ in range(MAX_READERS - 2):
            until(lambda: connect("FlowActivated"))
        until(lambda: status() == 503)
        stalled.close()
        until(lambda: status() == 200)
        with slow.makefile("rb") as file:
            sizes = re.findall(rb"\r\n([0-9A-Fa-f]+)\r\n", file.read(100_000))
    assert max(int(size, 16) for size in sizes) == 16 * 1024
