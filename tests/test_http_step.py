"""The guard's tests use a fake resolver and a fake transport, so they connect to nothing."""

import json
from decimal import Decimal
from urllib.parse import parse_qsl, unquote

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.contexts import context
from tests.harness.receiver import receiver
from tidegate.definitions import Http
from tidegate_runner import http_request, http_step
from tidegate_runner.messages import Value
from tidegate_runner.values import Scope, StepFailed

PUBLIC = "93.184.216.34"


def prepared(variables, from_caller=(), body=b""):
    ctx = context({"key": "the-secret", **variables}, body)
    scope = Scope(ctx, {"key": Value("secret", "the-secret", secret=True)})
    scope.from_caller.update(from_caller)
    return ctx, scope


def build(http, **variables):
    return http_request.build(http, 1, *prepared(variables))


async def send(http, body=b""):
    async with httpx.AsyncClient(trust_env=False) as client:
        return await http_step.run(http, 1, *prepared({}, body=body), client=client)


class FakeNetwork:
    def __init__(self, names, redirects=None):
        self.names, self.redirects, self.requests = names, redirects or {}, []

    async def resolve(self, host):
        return self.names.get(host, [host])

    def answer(self, request):
        self.requests.append(request)
        if location := self.redirects.get(request.headers["Host"]):
            return httpx.Response(307, headers={"Location": location})
        return httpx.Response(200)

    async def call(self, http, host, from_caller=("host",)):
        client = httpx.AsyncClient(transport=httpx.MockTransport(self.answer))
        ready = prepared({"host": host}, from_caller)
        return await http_step.run(http, 1, *ready, client=client, resolver=self.resolve)


@given(st.text().filter(lambda text: text not in (".", "..")))
def test_any_text_stays_one_value_wherever_it_is_put(text):
    url = build(Http("https://erp.test/a/${v}/b?q=${v}&r=1"), v=text).url
    path, _, query = url.raw_path.decode().partition("?")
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
    assert build(Http("https://u:${v}@erp.test/"), v="p@/x").url.password == "p@/x"
    assert build(Http("${v}/orders"), v="https://erp.test/v1").url == "https://erp.test/v1/orders"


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
    (request,) = network.requests
    assert (request.url.host, request.extensions["sni_hostname"]) == (PUBLIC, "shop.test")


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


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_body_follows_only_307_and_308(status):
    with receiver() as server:
        url = f"{server.url}/?status={status}&to=/moved"
        assert (await send(Http(url, method="get"), b"unsent")).json() == {"ok": True}
        assert server.requests[-1].body == b""
        if status >= 307:
            await send(Http(url), b"order")
            assert (server.requests[-1].path, server.requests[-1].body) == ("/moved", b"order")
        else:
            with pytest.raises(StepFailed, match="only 307 and 308"):
                await send(Http(url), b"order")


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
    with pytest.raises(StepFailed, match="ConnectError"):
        await send(Http(server.url))
