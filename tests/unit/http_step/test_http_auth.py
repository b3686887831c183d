"""Basic and OAuth credentials."""

import asyncio
import base64
import threading
from urllib.parse import parse_qsl

import pytest

from tests.harness.http_steps import build, send, worker
from tests.harness.receiver import BASIC, TokenApi, receiver
from tidegate import Permanent
from tidegate.project.definitions import Auth, Http
from tidegate.steps.errors import StepFailed
from tidegate.steps.http.oauth import Tokens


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
    with receiver(api := TokenApi()) as server:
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
    with receiver(api := TokenApi(expires_in=expires_in)) as server:
        async with worker(tokens=Tokens(lambda: clock[0])) as run:
            for clock[0], fetches in [(0, 1), (3500, 1), (3590, 2)]:
                await run(oauth(server))
                assert api.fetches == fetches


async def test_a_second_401_fails_the_attempt():
    api = TokenApi()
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

    api = TokenApi()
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
            server.answer = TokenApi()
            assert (await run(oauth(server))).status == 200


async def test_a_cycle_that_is_cancelled_while_it_fetches_takes_no_other_with_it():
    def hang(_request):
        server.answer = TokenApi()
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

    api = TokenApi()
    with receiver(answer) as server, receiver() as other, pytest.raises(StepFailed, match="401"):
        await send(oauth(server))
    paths = [request.path for request in server.requests]
    assert paths == ["/token", "/orders", "/result", "/token", "/result"]
    assert [request.headers["Authorization"] for request in other.requests] == [None]
