"""Basic and OAuth credentials, and a whole flow against a server that is hard to please."""

import asyncio
import base64
import json
import threading
import time
from urllib.parse import parse_qsl

import pytest

from tests.harness.http_steps import build, send, worker
from tests.harness.receiver import receiver
from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate import Permanent
from tidegate.definitions import Auth, Http
from tidegate_runner.http_tokens import Tokens
from tidegate_runner.values import StepFailed

BASIC = base64.b64encode(b"app:the-secret").decode()


class Api:
    """It takes only the token that it issued last."""

    def __init__(self, **issued):
        self.issued, self.fetches, self.valid = issued, 0, None

    def __call__(self, request):
        if request.path != "/token":
            return (200 if request.headers["Authorization"] == self.valid else 401), {}, b""
        self.fetches += 1
        token = f"Issued-Token-{self.fetches}"
        self.valid = f"Bearer {token}"
        return 200, {}, json.dumps({"access_token": token} | self.issued).encode()


def oauth(server, path="/orders", scope=None, **more):
    auth = Auth(None, None, f"{server.url}/token", "app", "${key}", scope)
    return Http(server.url + path, auth=auth, **more)


def test_basic_takes_any_text_and_an_absent_password():
    def pair(**auth):
        request = build(Http("https://erp.test", auth=Auth(**auth)), v="jörg")
        return base64.b64decode(request.headers["Authorization"].removeprefix("Basic ")).decode()

    assert pair(user="${v}", password="${key}") == "jörg:the-secret"
    assert pair(user="${key}") == "the-secret:"


async def test_many_requests_share_one_fetch_and_one_renewal():
    with receiver(api := Api()) as server:
        async with worker() as run:
            for fetches in (1, 2):
                await asyncio.gather(*(run(oauth(server, scope="a b")) for _ in range(100)))
                assert api.fetches == fetches
                api.valid = "revoked"
            await run(oauth(server, scope="c"))
            assert api.fetches == 3
    fetch = server.requests[0]
    assert fetch.body == b"grant_type=client_credentials&scope=a+b"
    assert fetch.headers["Authorization"] == f"Basic {BASIC}"


@pytest.mark.parametrize("expires_in", [3600, "3600"])
async def test_a_token_is_renewed_shortly_before_it_expires(expires_in):
    clock = [0]
    with receiver(api := Api(expires_in=expires_in)) as server:
        async with worker(tokens=Tokens(lambda: clock[0])) as run:
            for clock[0], fetches in [(0, 1), (3500, 1), (3590, 2)]:
                await run(oauth(server))
                assert api.fetches == fetches


async def test_a_second_401_fails_the_attempt():
    api = Api()
    with (
        receiver(lambda r: api(r) if r.path == "/token" else (401, {}, b"")) as server,
        pytest.raises(StepFailed, match="orders answered 401"),
    ):
        await send(oauth(server))
    assert [request.path for request in server.requests] == ["/token", "/orders"] * 2


async def test_a_server_that_wants_the_secret_in_the_form_gets_it_there():
    def answer(request):
        return (
            (401, {}, b"") if "Basic" in request.headers.get("Authorization", "") else api(request)
        )

    api = Api()
    with receiver(answer) as server:
        await send(oauth(server))
    assert dict(parse_qsl(server.requests[1].body.decode()))["client_secret"] == "the-secret"


@pytest.mark.parametrize(
    ("answer", "cause", "wait"),
    [
        ((429, {"Retry-After": "26"}, b"slow down"), "answered 429 .* 26 s: slow down", 26),
        ((403, {}, b"invalid_scope"), "answered 403: invalid_scope", 0),
        ((200, {}, b'{"token": "Not-For-The-Log"}'), "missing required field `access_token`$", 0),
        ((200, {}, b"<html>"), "cannot be read", 0),
        ((200, {}, b'{"access_token": "a\\nb"}'), "cannot be sent in a header", 0),
        ((307, {"Location": "http://127.0.0.1:1/"}, b""), "holds a secret", 0),
    ],
)
async def test_a_failed_fetch_is_shared_named_and_worth_a_retry(answer, cause, wait):
    with receiver(lambda _: answer) as server:
        async with worker() as run:
            steps = (run(oauth(server)) for _ in range(20))
            for failure in await asyncio.gather(*steps, return_exceptions=True):
                with pytest.raises(StepFailed, match=f"got no OAuth token: .*{cause}"):
                    raise failure
                assert (isinstance(failure, Permanent), failure.least_wait) == (False, wait)
            assert len(server.requests) == 1
            server.answer = Api()
            assert (await run(oauth(server))).status == 200


async def test_a_cycle_that_is_cancelled_while_it_fetches_takes_no_other_with_it():
    def hang(_request):
        server.answer = Api()
        hanging.set()
        released.wait(20)
        return 500, {}, b""

    hanging, released = threading.Event(), threading.Event()
    with receiver(hang) as server:
        async with worker() as run:
            first, second = (asyncio.create_task(run(oauth(server))) for _ in range(2))
            await asyncio.to_thread(hanging.wait, 20)
            first.cancel()
            assert (await second).status == 200
            released.set()


async def test_a_token_stays_with_its_origin_and_a_renewal_repeats_no_finished_post():
    def answer(request):
        if request.path == "/orders":
            api.valid = "revoked"
            return 303, {"Location": "/result"}, b""
        if (reply := api(request))[0] == 200 and request.path == "/result":
            return 302, {"Location": f"{other.url}/?status=401"}, b""
        return reply

    api = Api()
    with receiver(answer) as server, receiver() as other, pytest.raises(StepFailed, match="401"):
        await send(oauth(server))
    paths = [request.path for request in server.requests]
    assert paths == ["/token", "/orders", "/result", "/token", "/result"]
    assert [request.headers["Authorization"] for request in other.requests] == [None]


@pytest.fixture(scope="module")
def site(module_project):
    with receiver() as erp:
        yield project_for(erp, module_project).up(), erp


def project_for(erp, module_project):
    def sending(name, auth):
        http = f'{{ url = "{erp.url}/orders", auth = {{ {auth} }} }}'
        retry = 'retry = { attempts = 3, delay = "10ms", max_delay = "20ms" }'
        return flow(name, retry, steps=f'[{{ http = {http} }}, {{ python = "tell:tell" }}]')

    toml = '[variables]\nkey = { type = "secret", env = "KEY" }\n'
    toml += sending("basic", 'user = "app", password = "${key}"')
    toml += sending("limited", 'user = "${key}", password = "X"')
    grant = f'token_url = "{erp.url}/token", client_id = "app", client_secret = "${{key}}"'
    stack = module_project(toml + sending("oauth", grant), {"KEY": "the-secret", "no_proxy": "*"})
    (stack.folder / "tell.py").write_text(
        "def tell(ctx):\n    print(ctx.results[0].text())\n"
        "    raise ValueError(ctx.results[0].body)"
    )
    return stack


@pytest.mark.parametrize(("name", "scheme"), [("basic", "Basic"), ("oauth", "Bearer")])
def test_a_credential_that_a_server_echoes_is_stored_nowhere(site, name, scheme):
    def echo(request):
        if request.path == "/token":
            return api(request)
        return next(statuses, 200), {}, f"got {request.headers['Authorization']}".encode()

    stack, erp = site
    api, statuses, erp.answer = Api(), iter([500]), echo
    trigger = stack.send(name)
    until(lambda: not stack.get(f"flows/{name}")["active"])
    assert stack.settled(trigger)["lastError"].endswith(f"ValueError: b'got {scheme} ***'")
    assert stack.messages(trigger).count(f"got {scheme} ***") == 3
    for path in filter(lambda path: path.is_file(), stack.folder.rglob("*")):
        assert not any(s.encode() in path.read_bytes() for s in (BASIC[:-1], "Issued-Token")), path


def test_the_next_attempt_waits_for_retry_after(site):
    def limited(_request):
        times.append(time.time())
        return 429, {"Retry-After": "1"}, b""

    stack, erp = site
    times, erp.answer = [], limited
    trigger = stack.send("limited")
    until(lambda: len(times) >= 2)
    assert times[1] - times[0] >= 1
    assert stack.get(f"triggers/{trigger}")["lastError"].endswith("asks for a wait of 1 s")
