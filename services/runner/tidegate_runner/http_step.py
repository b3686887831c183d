"""Sends an HTTP step's request and follows its redirects."""

import asyncio
import json
from functools import cache
from typing import Any, NamedTuple

import httpx

from tidegate import units
from tidegate.context import Context
from tidegate.definitions import Http
from tidegate_runner import address_guard, http_request
from tidegate_runner.http_request import Request
from tidegate_runner.values import BadInput, Scope, StepFailed

MAX_REDIRECTS = 10
MAX_REPLY = 32 * units.MIB
_HARMLESS_HEADERS = ("accept", "content-type", "idempotency-key", "user-agent")


class Reply(NamedTuple):
    """What an HTTP step leaves in `ctx.results`."""

    status: int
    headers: httpx.Headers
    body: bytes

    def json(self, **options: Any) -> Any:
        return json.loads(self.body, **options)


@cache
def _shared_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=None)


async def run(
    http: Http,
    number: int,
    context: Context,
    scope: Scope,
    *,
    client: httpx.AsyncClient | None = None,
    resolver: address_guard.Resolver = address_guard.resolve,
) -> Reply:
    request = http_request.build(http, number, context, scope)
    guarded = request.caller_chose_host and not http.allow_private
    sends_secret = scope.holds_secret([http.url, http.headers, http.body])
    if request.caller_chose_host and sends_secret and not http.allow_hosts:
        raise StepFailed("a caller chose the host and the step sends a secret; list allow_hosts")
    try:
        async with asyncio.timeout(units.seconds(http.timeout)):
            for _ in range(MAX_REDIRECTS + 1):
                host = request.url.raw_host.decode()
                address_guard.check_allowed(host, http.allow_hosts)
                pinned = await address_guard.public_addresses(host, resolver) if guarded else []
                reply = await _send(client or _shared_client(), request, pinned)
                context.log(f"{_describe(request)} answered {reply.status}")
                following = _redirected(request, reply, scope.holds_secret(http.body))
                if following is None:
                    return _checked(request, reply, context)
                request = following
    except TimeoutError:
        raise StepFailed(f"{_describe(request)} took more than {http.timeout}") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = f"{type(error).__name__}: {error}"
        raise StepFailed(f"{_describe(request)} failed: {cause}") from None
    raise StepFailed(f"{_describe(request)} is past {MAX_REDIRECTS} redirects")


def _describe(request: Request) -> str:
    return f"{request.method} {request.url.copy_with(userinfo=b'')}"


async def _send(client: httpx.AsyncClient, request: Request, pinned: list[str]) -> Reply:
    for address in pinned[:-1]:
        try:
            return await _exchange(client, _outgoing(request, address))
        except httpx.ConnectError:
            continue
    return await _exchange(client, _outgoing(request, pinned[-1] if pinned else None))


def _outgoing(request: Request, address: str | None) -> httpx.Request:
    outgoing = httpx.Request(
        request.method, request.url, headers=request.headers, content=request.body
    )
    if address:
        outgoing.extensions["sni_hostname"] = request.url.raw_host.decode()
        outgoing.url = request.url.copy_with(host=address)
        # The pool goes by address, and the certificate was checked for this one name.
        outgoing.headers["Connection"] = "close"
    return outgoing


async def _exchange(client: httpx.AsyncClient, outgoing: httpx.Request) -> Reply:
    response = await client.send(outgoing, stream=True)
    client.cookies.clear()
    try:
        body = bytearray()
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > MAX_REPLY:
                raise StepFailed("the reply is larger than 32 MiB")
        return Reply(response.status_code, response.headers, bytes(body))
    finally:
        await response.aclose()


def _redirected(request: Request, reply: Reply, secret_body: bool) -> Request | None:
    # The other codes would turn the request into a GET and drop its body unnoticed.
    plain = request.method in ("GET", "HEAD") and not request.body
    if reply.status not in ((301, 302, 303, 307, 308) if plain else (307, 308)):
        return None
    if "location" not in reply.headers:
        return None
    url = request.url.join(reply.headers["location"])
    if (url.scheme, url.netloc) == (request.url.scheme, request.url.netloc):
        return request._replace(url=url)
    if secret_body:
        raise StepFailed(f"{_describe(request)} redirects to {url.host}; the body holds a secret")
    kept = [(name, value) for name, value in request.headers.items() if name in _HARMLESS_HEADERS]
    return request._replace(url=url, headers=httpx.Headers(kept, encoding="utf-8"))


def _checked(request: Request, reply: Reply, context: Context) -> Reply:
    if 200 <= reply.status < 300:
        return reply
    if reply.body:
        context.log(reply.body[: 64 * units.KIB].decode(errors="replace"))
    moved = "; a request with a body follows only 307 and 308" if 301 <= reply.status <= 303 else ""
    permanent = 400 <= reply.status < 500 and reply.status not in (408, 429)
    raise (BadInput if permanent else StepFailed)(
        f"{_describe(request)} answered {reply.status}{moved}"
    )
