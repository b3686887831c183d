import hashlib
import json
import os
import socket

import pytest

from tests.harness.brokers import stored_events
from tests.harness.stack import DESCRIBE, flow

MIB = 2**20
TOML = f"""
[variables]
token = {{ type = "secret", env = "HOOK_TOKEN" }}
[webhooks.guarded]
path = "shop/guarded"
token = "${{token}}"
[webhooks.literal]
path = "literal"
token = "a literal token"
[webhooks.unguessable]
{flow("any", steps=DESCRIBE)}
{flow("small", webhook='max_body = "1KiB"', steps=DESCRIBE)}
"""


@pytest.fixture(scope="module")
def stack(module_project):
    return module_project(TOML, {"HOOK_TOKEN": "c2VjcmV0+/token=="}).up()


def stored(stack):
    return len(stored_events(stack.nats, "TIDEGATE_TRIGGERS"))


def raw(stack, request):
    with socket.create_connection(("127.0.0.1", stack.port), timeout=10) as connection:
        connection.sendall(request)
        return connection.recv(65536)


@pytest.mark.parametrize("size", [0, 1, 64 * 1024, 64 * 1024 + 1, MIB, 32 * MIB])
def test_a_body_reaches_the_step_and_the_download_byte_for_byte(stack, size):
    body = os.urandom(size)
    trigger = stack.send("any", content=body, headers={"Content-Type": "text/html"})
    assert stack.seen(trigger)["sha256"] == hashlib.sha256(body).hexdigest()
    download = stack.admin("GET", f"triggers/{trigger}/payload")
    assert download.content == body
    assert download.headers["Content-Type"] == "application/octet-stream"
    assert download.headers["Content-Disposition"].startswith("attachment")


def test_a_chunked_body_arrives_whole(stack):
    chunks = [os.urandom(30_000) for _ in range(10)]
    seen = stack.seen(stack.send("any", content=iter(chunks)))
    assert seen["sha256"] == hashlib.sha256(b"".join(chunks)).hexdigest()


def test_a_length_beside_chunks_cuts_nothing_off(stack):
    head = b"POST /hooks/any HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\nTransfer-Encoding: chunked"
    reply = raw(stack, head + b"\r\n\r\n2\r\nab\r\n2\r\ncd\r\n0\r\n\r\n")
    trigger = json.loads(reply.partition(b"\r\n\r\n")[2])["triggerId"]
    assert stack.seen(trigger)["sha256"] == hashlib.sha256(b"abcd").hexdigest()


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "PATCH", "DELETE"])
def test_method_query_and_headers_reach_the_step(stack, method):
    headers = [("X-Tag", "a"), ("X-Tag", "b"), ("Status", "404"), ("Nats-Rollup", "all")]
    reply = stack.http.request(
        method, "/hooks/any/?tag=1&tag=2&note=&city=K%C3%B6ln", headers=headers
    )
    assert reply.json() == {"triggerId": reply.json()["triggerId"], "status": "QUEUED"}
    seen = stack.seen(reply.json()["triggerId"])
    assert seen["method"] == method
    assert seen["query"] == [["tag", "1"], ["tag", "2"], ["note", ""], ["city", "Köln"]]
    assert [value for name, value in seen["headers"] if name == "x-tag"] == ["a", "b"]


@pytest.mark.parametrize(
    ("address", "headers"),
    [
        ("shop/guarded?t=c2VjcmV0%2B%2Ftoken%3D%3D", {}),
        ("shop/guarded?t=c2VjcmV0+/token==", {}),
        ("shop/guarded", {"Authorization": "Bearer c2VjcmV0+/token=="}),
        ("literal?a=1&t=a+literal+token", {"Authorization": "Basic for-a-proxy"}),
        ("literal", {"Authorization": "bearer a literal token"}),
    ],
)
def test_the_token_is_taken_from_the_query_or_the_header(stack, address, headers):
    assert stack.http.post(f"/hooks/{address}", headers=headers).status_code == 200


def test_a_webhook_without_a_path_gets_a_long_random_one(stack):
    url = stack.get("webhooks/unguessable")["url"]
    assert len(url.removeprefix(f"{stack.url}/hooks/")) >= 32
    trigger = stack.get(f"triggers/{stack.http.post(url).json()['triggerId']}")
    assert (trigger["status"], trigger["runs"]) == ("QUEUED", [])
    assert "attached" in trigger["waitingFor"]


def test_refusals_name_their_cause_and_store_nothing(stack):
    before = stored(stack)
    literal_hash = "sha256:" + hashlib.sha256(b"a literal token").hexdigest()
    for status, cause, address, options in [
        (401, "missing", "shop/guarded", {}),
        (401, "wrong", "shop/guarded?t=nope", {"content": b"x" * 5 * MIB}),
        (401, "wrong", "shop/guarded?t=", {}),
        (401, "wrong", "shop/guarded?t=${token}", {}),
        (401, "wrong", f"literal?t={literal_hash}", {}),
        (404, "no webhook", "nowhere", {}),
        (404, "no webhook", "any.%3E%20*", {}),
        (404, "no webhook", "", {}),
        (413, "max_body", "any", {"content": b"x" * (32 * MIB + 1)}),
        (413, "max_body", "small", {"content": iter([b"x" * 1000, b"x" * 25])}),
        (414, "query", "any?q=" + "x" * 40_000, {}),
        (431, "headers", "any", {"headers": {f"X-{n}": "x" * 8000 for n in range(10)}}),
    ]:
        reply = stack.http.post(f"/hooks/{address}", **options)
        assert reply.headers["Content-Type"] == "application/problem+json"
        assert (reply.status_code, reply.json()["status"]) == (status, status)
        assert cause in reply.json()["detail"]
    assert stored(stack) == before
    refusal = stack.get("webhooks/guarded")["refusals"][0]
    assert (refusal["status"], refusal["count"]) == (401, 3)


def test_a_body_that_ends_early_is_not_stored(stack):
    before = stored(stack)
    for framing in (
        b"Content-Length: 100\r\n\r\nhalf",
        b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
    ):
        with socket.create_connection(("127.0.0.1", stack.port)) as connection:
            connection.sendall(b"POST /hooks/any HTTP/1.1\r\nHost: x\r\n" + framing)
            connection.shutdown(socket.SHUT_WR)
            assert b" 200 " not in connection.recv(1000)
    stack.settled(stack.send("any"))
    assert stored(stack) == before + 1


def test_a_huge_declared_length_is_refused_without_the_body(stack):
    request = b"POST /hooks/any HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n"
    assert raw(stack, request).startswith(b"HTTP/1.1 413")


def test_odd_bytes_and_open_connections_hold_up_no_one(stack):
    gateway = stack.pid("serve gateway")
    stalled = [socket.create_connection(("127.0.0.1", stack.port)) for _ in range(300)]
    for connection in stalled:
        connection.sendall(b"POST /hooks/any HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
    reply = raw(
        stack,
        b"POST /hooks/any?%ff=%00&%=%zz HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\n"
        b'Content-Type: \xff;charset="\r\nX-Quotes: ' + b'"\xe9' * 30_000 + b"\r\n\r\n",
    )
    seen = stack.seen(json.loads(reply.partition(b"\r\n\r\n")[2])["triggerId"])
    assert ["x-quotes", '"\xe9' * 30_000] in seen["headers"]
    assert stack.pid("serve gateway") == gateway
    for connection in stalled:
        connection.close()


def test_events_are_cloudevents_that_any_client_can_read(stack):
    trigger = stack.send("any", content=b"a body")
    run = stack.settled(trigger)["runs"][0]["runId"]
    stack.get(f"runs/{run}")
    received = stored_events(stack.nats, "TIDEGATE_TRIGGERS")[-1]
    assert (received["specversion"], received["type"]) == ("1.0", "TriggerReceived")
    assert (received["source"], received["data"]["triggerId"]) == ("/tidegate/gateway", trigger)
    finished = stored_events(stack.nats, "TIDEGATE_RUNS", "RunFinished")[-1]
    data = finished["data"]
    assert finished["natsSubject"].startswith("tidegate.runs.any.")
    assert (data["runId"], data["flow"], data["status"]) == (run, "any", "SUCCESS")
    assert data["startedAt"] <= data["finishedAt"]
    assert [(t["id"], t["status"]) for t in data["triggers"]] == [(trigger, "SUCCESS")]
    assert "body" not in json.dumps(data)


def test_a_t_that_is_no_token_takes_no_other_parameter_along(stack):
    assert stack.seen(stack.send("any?t=5&quantity=5"))["query"] == [["quantity", "5"]]
