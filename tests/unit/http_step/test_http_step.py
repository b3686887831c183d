"""The guard's tests use a fake resolver and fake connections, so they connect to nothing."""

import base64
import json
from datetime import timedelta
from decimal import Decimal
from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict

from tests.harness.contexts import NOON
from tests.harness.http_steps import build, prepared, send, worker
from tests.harness.receiver import receiver
from tidegate import Permanent
from tidegate.project.definitions import Auth, Http
from tidegate.steps.errors import BadInput, StepFailed
from tidegate.steps.http import http_reply, http_step, redirects
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.http.oauth import Tokens

PUBLIC = "93.184.216.34"


class FakeNetwork:
    def __init__(self, names, redirects=None):
        self.names, self.redirects, self.requests = names, redirects or {}, []

    async def resolve(self, host):
        return self.names.get(host, [host])

    async def exchange(self, request, pinned, log):
        self.requests.append((request.url.host, pinned))
        if location := self.redirects.get(request.url.host):
            return Reply(307, CIMultiDict(Location=location), b"")
        return Reply(200, CIMultiDict(), b'{"access_token": "a-fake-token"}')

    async def call(self, http, host, from_caller=("host",)):
        client = http_step.Client(self, Tokens(), self.resolve)
        return await http_step.run(http, 1, *prepared({"host": host}, from_caller), client=client)


@given(st.text().filter(lambda text: text not in (".", "..")))
def test_any_text_stays_one_value_wherever_it_is_put(text):
    url = build(Http("https://erp.test/a/${v}/b?q=${v}&r=1"), v=text).url
    path, _, query = url.raw_path_qs.partition("?")
    assert [unquote(part) for part in path.split("/")] == ["", "a", text, "b"]
    assert parse_qsl(query, keep_blank_values=True) == [("q", text), ("r", "1")]

    def body(template, content_type):
        http = Http("https://erp.test", body=template, headers={"content-type": content_type})
        return build(http, v=text).body.decode()

    expected = {"a": f'"{text}', "b": text}
    assert json.loads(body({"a": '"${v}', "b": "${v}"}, "application/json")) == expected
    assert json.loads(body('{"a": "\\"${v}", "b": ${v}}', "application/json")) == expected
    form = body("a=${v}", "application/x-www-form-urlencoded")
    assert parse_qsl(form, keep_blank_values=True) == [("a", text)]
    assert body("<a>${v}</a>", "text/xml").count("<") == 2


def test_values_keep_their_type_in_json_and_are_never_filled_in_twice():
    template = {"n": "${n}", "list": ["${none}", "${text}"], "at": "${prop_actualruntime}"}
    request = build(Http("https://erp.test", body=template), n=Decimal("19.90"), text="${key}")
    assert request.body == b'{"n":19.90,"list":[null,"${key}"],"at":"2026-03-01T12:00:00+00:00"}'


def test_credentials_and_a_whole_address_can_be_variables():
    request = build(Http("https://u:${v}@erp.test/"), v="p@/x")
    assert (base64.b64decode(request.credential), request.url.password) == (b"u:p@/x", None)
    request = build(Http("${v}/orders"), v="https://erp.test/v1")
    assert str(request) == "POST https://erp.test/v1/orders"


@pytest.mark.parametrize(
    ("http", "value", "cause"),
    [
        (Http("https://${v}.erp.test/"), "evil.test/", "host name"),
        (Http("https://erp.test${v}"), "@evil.test", "host name"),
        (Http("https://erp.test/a/${v}/b"), "..", "lead out"),
        (Http("https://erp.test/a/${v}${v}/b"), ".", "lead out"),
        (Http("${v}"), "file:///etc/hostname", "must start with"),
        (Http("https://erp.test", headers={"X-A": "${v}"}), "a\r\nX-B: b", "line break"),
    ],
)
def test_a_value_that_cannot_fit_fails_the_step(http, value, cause):
    with pytest.raises(StepFailed, match=cause):
        build(http, v=value)


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.0.1", "169.254.1.1"),
        *("100.64.0.1", "224.0.0.1", "::1", "::", "fe80::1", "fd00::1", "fec0::1"),
        *("::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
async def test_a_caller_cannot_choose_a_private_address(address):
    network = FakeNetwork({"shop.test": [PUBLIC, address]})
    with pytest.raises(StepFailed, match="private"):
        await network.call(Http("http://${host}/"), "shop.test")
    assert not network.requests


async def test_the_checked_address_is_the_one_connected_to_and_redirects_are_checked_too():
    names = {"shop.test": [PUBLIC], "inner.test": ["10.0.0.1"]}
    network = FakeNetwork(names, {"shop.test": "http://inner.test/"})
    with pytest.raises(StepFailed, match=r"inner\.test is a private"):
        await network.call(Http("https://${host}/"), "shop.test")
    assert network.requests == [("shop.test", [PUBLIC])]


async def test_the_operator_can_choose_or_allow_a_private_address():
    network = FakeNetwork({"inner.test": ["10.0.0.1"]})
    await network.call(Http("http://${host}/"), "inner.test", from_caller=())
    await network.call(Http("http://${host}/", allow_private=True), "inner.test")
    await network.call(Http("http://inner.test/${host}"), "only-a-path")
    assert len(network.requests) == 3


async def test_a_secret_goes_only_to_listed_hosts():
    network = FakeNetwork({"a.shop.test": [PUBLIC], "evil.test": [PUBLIC]})
    secret = {"url": "https://${host}/", "headers": {"X-Key": "${key}"}}
    with pytest.raises(StepFailed, match="list allow_hosts"):
        await network.call(Http(**secret), "a.shop.test")
    with pytest.raises(StepFailed, match="not in allow_hosts"):
        await network.call(Http(**secret, allow_hosts=["*.shop.test"]), "evil.test")
    await network.call(Http(**secret, allow_hosts=["*.shop.test"]), "a.shop.test")
    assert len(network.requests) == 1


async def test_a_token_url_is_guarded_like_any_other():
    network = FakeNetwork({"a.shop.test": [PUBLIC], "in.shop.test": ["10.0.0.1"]})
    auth = Auth(token_url="https://${host}/token", client_id="app", client_secret="${key}")
    for host, allowed, cause in [
        ("a.shop.test", [], "list allow_hosts"),
        ("a.shop.test", ["erp.test"], "a.shop.test is not in allow_hosts"),
        ("in.shop.test", ["*.test"], "private"),
    ]:
        with pytest.raises(StepFailed, match=cause):
            await network.call(Http("https://erp.test", auth=auth, allow_hosts=allowed), host)
    await network.call(Http("https://erp.test", auth=auth, allow_hosts=["*.test"]), "a.shop.test")
    assert network.requests == [("a.shop.test", [PUBLIC]), ("erp.test", [])]


@pytest.mark.parametrize(
    ("method", "status", "then"),
    [
        *(("GET", status, "GET") for status in (301, 302, 303, 307, 308)),
        *(("POST", 302, "GET"), ("POST", 303, "GET"), ("PUT", 303, "GET")),
        *(("POST", 307, "POST"), ("POST", 308, "POST"), ("PUT", 307, "PUT")),
    ],
)
async def test_a_redirect_is_followed_with_the_right_method(method, status, then):
    with receiver() as server:
        url = f"{server.url}/?status={status}&to=/moved"
        http = Http(url, method=method, headers={"Content-Type": "a/b"})
        assert (await send(http, b"order")).json() == {"ok": True}
    _, second = server.requests
    assert (second.command, second.path) == (then, "/moved")
    assert second.body == (b"" if then == "GET" else b"order")
    assert ("Content-Type" in second.headers) == (then == method)
    assert "Cookie" not in second.headers


@pytest.mark.parametrize(
    ("method", "script", "cause"),
    [
        ("POST", "status=301&to=/new", "301: it has moved to .*/new"),
        ("PUT", "status=302&to=/new", "302: it has moved"),
        ("POST", "status=307&to=ftp://erp.test/", "Location that is not valid"),
        ("POST", "status=307&to=http://[", "Location that is not valid"),
        ("POST", "status=300", "answered 300"),
    ],
)
async def test_a_redirect_that_is_not_followed_is_not_retried(method, script, cause):
    with receiver() as server, pytest.raises(BadInput, match=cause):
        await send(Http(f"{server.url}/?{script}", method=method), b"order")
    assert len(server.requests) == 1


def test_a_post_that_is_only_sent_on_to_https_keeps_its_body_by_failing():
    request = build(Http("http://erp.test/orders?a=1"))
    moved = Reply(302, CIMultiDict(Location="https://erp.test/orders?a=1"), b"")
    with pytest.raises(BadInput, match="it has moved to https"):
        redirects.follow(request, moved)


async def test_each_status_succeeds_is_retried_or_fails_for_good():
    async def fate(status, **listed):
        try:
            return (await run(Http(f"{server.url}/?status={status}", **listed))).status
        except StepFailed as failure:
            return "failed" if isinstance(failure, Permanent) else "retried"

    with receiver() as server:
        async with worker() as run:
            assert {await fate(s) for s in (401, 408, 423, 425, 429, 500, 599)} == {"retried"}
            assert {await fate(s) for s in (400, 403, 404, 409, 422)} == {"failed"}
            for status in (202, 302, 409, 503):
                assert await fate(status, ok=[status]) == status
                assert await fate(status, retry_on=[status]) == "retried"
            assert (await fate(200, ok=[404]), await fate(503, retry_on=[409])) == (200, "retried")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "26"}, 26),
        ({"Retry-After": "2.5"}, 2.5),
        ({"Retry-After": "Sun, 01 Mar 2026 12:01:00 GMT"}, 60),
        ({"Retry-After": "Sunday, 01-Mar-26 12:01:00 GMT"}, 60),
        ({"Retry-After": "Sun Mar  1 12:01:00 2026"}, 60),
        ({"Retry-After": "1 Mar 2026 11:00:30 GMT", "Date": "1 Mar 2026 11:00:00 GMT"}, 30),
        ({"Retry-After": "Sun, 01 Mar 2020 12:00:00 GMT"}, 0),
        ({"Retry-After": "9" * 5000}, timedelta(days=36500).total_seconds()),
        *(({"Retry-After": text}, 0) for text in ("", "-5", "soon", "nan", "32 Mar 2026 1:00")),
    ],
)
def test_retry_after_is_read_as_seconds_or_a_date(headers, seconds):
    assert http_reply.least_wait(Reply(429, CIMultiDict(headers), b""), NOON) == seconds


async def test_credentials_in_the_url_are_kept_within_their_origin():
    with receiver() as server:
        url = f"{server.url}/?status=307&to={server.url}/moved"
        await send(Http(url.replace("//", "//user:pw@", 1)), b"order")
    assert [r.headers["Authorization"] for r in server.requests] == ["Basic dXNlcjpwdw=="] * 2


async def test_the_url_is_sent_as_it_was_written():
    target = "/a%2Fb//c%7e;v=1?sig=a%2Fb%3D&list[]=1+2&empty"
    with receiver() as server:
        await send(
            Http(f"{server.url}{target}&city=Köln Süd#top", headers={"Content-Length": "1"}),
            b"order",
        )
    assert server.requests[0].path == f"{target}&city=K%C3%B6ln%20S%C3%BCd"
    assert server.requests[0].body == b"order"
    assert build(Http("https://Köln.test")).url.raw_host == "xn--kln-sna.test"


async def test_credentials_never_cross_origins():
    with receiver() as first, receiver() as second:
        url = f"{first.url}/?status=307&to={second.url}".replace("//", "//user:pw@", 1)
        await send(Http(url, headers={"X-Key": "${key}", "Cookie": "a=1"}), b"order")
        assert {"X-Key", "Cookie", "Authorization"} <= set(first.requests[0].headers)
        assert not {"x-key", "cookie", "authorization"} & set(
            map(str.lower, second.requests[0].headers)
        )
        with pytest.raises(StepFailed, match="holds a secret"):
            await send(Http(url, body={"key": "${key}"}))
        assert len(second.requests) == 1


async def test_slow_looping_and_absent_servers_fail_with_their_cause():
    with receiver() as server:
        with pytest.raises(StepFailed, match="took more than 100ms"):
            await send(Http(f"{server.url}/?sleep=0.5", timeout="100ms"))
        server.status = 307
        with pytest.raises(StepFailed, match="10 redirects"):
            await send(Http(server.url))
    with pytest.raises(StepFailed, match=r"cannot connect to .*: Connection refused"):
        await send(Http(server.url))
