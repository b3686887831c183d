"""Kept connections, TLS and proxies, all on loopback."""

import asyncio
import socket
import ssl
import threading

import pytest
import trustme
from yarl import URL

from tests.harness.forward_proxy import forward_proxy
from tests.harness.http_steps import send, worker
from tests.harness.receiver import CLOSE, RESET, Handler, receiver
from tidegate.project.definitions import Http
from tidegate.steps.errors import StepFailed
from tidegate.steps.http import address_guard
from tidegate.steps.http.proxies import Proxies

FINE = (200, {}, b"fine")
AUTHORITY = trustme.CA()
TLS = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
AUTHORITY.issue_cert("shop.test", "127.0.0.1").configure_cert(TLS)


@pytest.fixture(scope="module")
def trusting():
    with AUTHORITY.cert_pem.tempfile() as path:
        yield {"SSL_CERT_FILE": path}


def together(count):
    """An answer that comes only once this many requests are in flight."""
    barrier = threading.Barrier(count, timeout=20)

    def answer(_request):
        barrier.wait()
        return FINE

    return answer


async def test_no_request_waits_for_another():
    with receiver(together(250)) as server:
        async with worker() as run:
            replies = await asyncio.gather(*(run(Http(server.url)) for _ in range(250)))
    assert {reply.body for reply in replies} == {b"fine"}


@pytest.mark.parametrize("drop", [RESET, CLOSE])
async def test_only_a_request_that_is_safe_to_repeat_goes_again_on_a_new_connection(drop):
    with receiver(together(5)) as server:
        async with worker() as run:
            await asyncio.gather(*(run(Http(server.url)) for _ in range(5)))
            server.answer = lambda request: drop if request.reused else FINE
            for method in ("GET", "PUT"):
                assert (await run(Http(server.url, method=method))).body == b"fine"
            with pytest.raises(StepFailed, match=r"the connection .* before the reply came"):
                await run(Http(server.url))
    sent = [(request.command, request.reused) for request in server.requests[5:]]
    assert sent == [("GET", 1), ("GET", 0), ("PUT", 1), ("PUT", 0), ("POST", 1)]


@pytest.mark.parametrize("tls", [None, TLS])
def test_a_connection_that_was_closed_between_cycles_is_not_used(tls, trusting):
    with receiver(lambda _: FINE, tls) as server, asyncio.Runner() as loop:
        steps = worker(trusting)
        run = loop.run(steps.__aenter__())
        for _ in range(3):
            assert loop.run(run(Http(server.url))).body == b"fine"
            server.requests[-1].connection.shutdown(socket.SHUT_RDWR)
        loop.run(steps.__aexit__(None, None, None))


@pytest.mark.parametrize("body", [b"", b"{}"])
async def test_a_204_is_a_success_even_with_a_body_that_it_must_not_have(body):
    class InOnePiece(Handler):
        wbufsize = -1

    with receiver(lambda _: (204, {}, body), handler=InOnePiece) as server:
        async with worker() as run:
            assert [(await run(Http(server.url))).status for _ in range(3)] == [204] * 3
    assert len(server.requests) == 3


async def test_a_private_authority_is_trusted_only_when_it_is_named(trusting, tmp_path):
    with receiver(tls=TLS) as server:
        assert (await send(Http(server.url), environment=trusting)).status == 200
        with pytest.raises(StepFailed, match=r"certificate is refused: .*issuer.*SSL_CERT_FILE"):
            await send(Http(server.url))
        with pytest.raises(StepFailed, match=r"SSL_CERT_FILE names .*gone.pem"):
            await send(Http(server.url), environment={"SSL_CERT_FILE": f"{tmp_path}/gone.pem"})
    with receiver() as plain, pytest.raises(StepFailed, match=r"cannot connect to .*SSL"):
        await send(Http(plain.url.replace("http", "https")))


@pytest.mark.parametrize("proxy_tls", [None, TLS])
@pytest.mark.parametrize("settings", [("HTTP_PROXY", "https_proxy"), ("ALL_PROXY",)])
async def test_requests_go_through_the_proxy_which_alone_gets_its_password(
    settings, proxy_tls, trusting
):
    with receiver(tls=TLS) as server, forward_proxy(server, proxy_tls) as proxy:
        environment = trusting | dict.fromkeys(settings, proxy.url.replace("//", "//user:pw@"))
        for scheme in ("http", "https"):
            await send(Http(f"{scheme}://shop.test/orders"), environment=environment)
    assert [r.path for r in proxy.requests] == ["http://shop.test/orders", "shop.test:443"]
    assert {r.headers["Proxy-Authorization"] for r in proxy.requests} == {"Basic dXNlcjpwdw=="}
    assert "Proxy-Authorization" not in server.requests[0].headers


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_that_fails_is_named_without_its_password(scheme):
    http = Http(f"{scheme}://shop.test/")
    with forward_proxy() as proxy:
        proxy.status, environment = 407, {"ALL_PROXY": proxy.url.replace("//", "//user:pw@")}
        with pytest.raises(StepFailed, match=f"{proxy.url} of ALL_PROXY: the proxy answered 407$"):
            await send(http, environment=environment)
    with pytest.raises(StepFailed, match=f"{proxy.url} of ALL_PROXY: .*Connection refused$"):
        await send(http, environment=environment)


@pytest.mark.parametrize("proxied", [False, True])
async def test_a_callers_host_is_reached_at_its_checked_address_under_its_own_name(
    proxied, trusting, monkeypatch
):
    async def resolver(_host):
        return ["127.0.0.1"]

    # The test's server stands in for a public one.
    monkeypatch.setattr(address_guard, "is_public", lambda address: address == "127.0.0.1")
    with receiver(lambda _: FINE, TLS) as server, forward_proxy(server) as proxy:
        port, environment = server.server_port, trusting | {"HTTPS_PROXY": proxy.url * proxied}
        http = Http(f"https://${{host}}:{port}/")
        async with worker(environment, resolver=resolver) as run:
            await run(http, variables={"host": "shop.test"}, from_caller=["host"])
            with pytest.raises(StepFailed, match=r"not valid for 'other\.test'"):
                await run(http, variables={"host": "other.test"}, from_caller=["host"])
    assert [request.headers["Host"] for request in server.requests] == [f"shop.test:{port}"]
    assert [request.path for request in proxy.requests] == [f"127.0.0.1:{port}"] * 2 * proxied


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "other"),
    [
        ("localhost,fd00:1::/64", "[fd00:1::5]", "[fd00:2::5]"),
        ("localhost,fd00:1::/64", "localhost:81", "notlocalhost"),
        ("10.0.0.0/8, ::1", "10.2.3.4", "11.2.3.4"),
        ("10.0.0.0/8, ::1", "[::1]:81", "10.shop.test"),
        ("[::1]:81", "[::1]:81", "[::1]:82"),
        ("Shop.test", "api.shop.test", "myshop.test"),
        (".shop.test", "shop.test.", "shop.test.example"),
        ("*.shop.test:80", "a.shop.test", "a.shop.test:81"),
        ("http://a.test,https://b.test", "a.test", "b.test"),
        ("[,//,1.2.3.4/99,,<local>,a.test", "a.test", "1.2.3.4"),
    ],
)
def test_no_proxy_takes_names_networks_and_ports(no_proxy, exempt, other):
    proxies = Proxies({"HTTP_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy})
    assert proxies.choose(URL(f"http://{exempt}/")) is None
    assert proxies.choose(URL(f"http://{other}/")).url == URL("http://proxy.test:3128")


@pytest.mark.parametrize(
    ("value", "cause"),
    [("socks5h://u:pw@p.test", "ALL_PROXY names a socks5h proxy"), ("p:x", "ALL_PROXY is not a")],
)
def test_a_setting_that_cannot_be_used_is_named_where_it_applies(value, cause):
    environment = {"ALL_PROXY": value, "HTTPS_PROXY": "http://proxy.test"}
    with pytest.raises(StepFailed, match=cause):
        Proxies(environment).choose(URL("http://shop.test"))
    assert Proxies(environment).choose(URL("https://shop.test")).setting == "HTTPS_PROXY"
    assert Proxies(environment | {"no_proxy": "*"}).choose(URL("http://shop.test")) is None
