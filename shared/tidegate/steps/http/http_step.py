"""Runs an HTTP step: its token, its request and that request's redirects."""

import asyncio
import os
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from tidegate.basics import units
from tidegate.context import Context
from tidegate.project.definitions import Http
from tidegate.steps import learned_secrets
from tidegate.steps.errors import BadInput, StepFailed
from tidegate.steps.http import address_guard, http_reply, http_request, redirects
from tidegate.steps.http.connections import Connections
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.http.http_request import Request
from tidegate.steps.http.oauth import Grant, Token, Tokens
from tidegate.steps.scope import Scope

MAX_REDIRECTS = 10


class Client(NamedTuple):
    """Holds what the HTTP steps of all cycles in a worker share."""

    connections: Connections
    tokens: Tokens
    resolver: address_guard.Resolver = address_guard.resolve


@lru_cache(maxsize=1)
def _client_for(_loop: asyncio.AbstractEventLoop) -> Client:
    return Client(Connections(os.environ), Tokens())


async def run(
    http: Http,
    idempotency_key: str,
    context: Context,
    scope: Scope,
    *,
    client: Client | None = None,
) -> Reply:
    request = http_request.build(http, idempotency_key, context, scope)
    grant = Grant.of(http.auth, scope)
    caller_chose_host = request.caller_chose_host or (grant and grant.caller_chose_host)
    unlisted = caller_chose_host and not http.allow_hosts
    if unlisted and (http.auth or scope.holds_secret([http.url, http.headers, http.body])):
        raise StepFailed("a caller chose the host and the step sends a secret; list allow_hosts")
    call = _Call(http, request, client or _client_for(asyncio.get_running_loop()), context.log)
    try:
        async with asyncio.timeout(units.seconds(http.timeout)):
            reply = await call.follow(request, grant)
    except TimeoutError:
        raise StepFailed(f"{call.current} took more than {http.timeout}") from None
    return http_reply.accepted(http, str(call.current), reply, context.log)


class _Call:
    """Makes the requests of one step in one cycle. Errors name the `current` one."""

    def __init__(
        self, http: Http, request: Request, client: Client, log: Callable[[str], None]
    ) -> None:
        self.current = request
        self._http = http
        self._client = client
        self._log = log

    async def follow(self, request: Request, grant: Grant | None = None) -> Reply:
        token = None
        if grant:
            token = await self._token(grant)
            request = request.with_credential("Bearer", token.value)
        for _ in range(MAX_REDIRECTS + 1):
            reply = await self._send(request)
            if reply.status == 401 and grant and token and request.credential == token.value:
                renewed, token = await self._token(grant, rejected=token), None
                request = request.with_credential("Bearer", renewed.value)
                reply = await self._send(request)
            listed = reply.status in self._http.ok or reply.status in self._http.retry_on
            if listed or reply.status not in redirects.STATUSES:
                return reply
            request = redirects.follow(request, reply)
        raise BadInput(f"{request} is past {MAX_REDIRECTS} redirects")

    async def _token(self, grant: Grant, rejected: Token | None = None) -> Token:
        # The host is checked here too, because a token that another step fetched needs no request.
        address_guard.check_allowed(grant.url.raw_host or "", self._http.allow_hosts)
        self.current = grant.request()
        return await self._client.tokens.get(grant, self.follow, rejected)

    async def _send(self, request: Request) -> Reply:
        self.current = request
        address_guard.check_allowed(request.url.raw_host or "", self._http.allow_hosts)
        guarded = request.caller_chose_host and not self._http.allow_private
        pinned = await self._public_addresses(request) if guarded else []
        try:
            reply = await self._client.connections.exchange(request, pinned, self._log)
        finally:
            # It is noted this late because only the newest secrets are kept, and errors follow now.
            if request.credential:
                learned_secrets.note(request.credential)
        self._log(f"{request} answered {reply.status}")
        return reply

    async def _public_addresses(self, request: Request) -> list[str]:
        host = request.url.raw_host or ""
        try:
            return await address_guard.public_addresses(host, self._client.resolver)
        except (OSError, UnicodeError) as error:
            message = f"cannot resolve {host}: {error}"
            if proxy := self._client.connections.proxies.choose(request.url):
                message += f"; a caller chose it, so only allow_private leaves that to {proxy}"
            raise StepFailed(message) from None
