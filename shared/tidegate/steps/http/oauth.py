"""Fetches OAuth tokens by the client credentials grant. All cycles of a worker share them."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote_plus

import msgspec
from multidict import CIMultiDict
from yarl import URL

from tidegate.bodies import encoding, forms
from tidegate.project.definitions import Auth
from tidegate.steps import learned_secrets
from tidegate.steps.errors import StepFailed
from tidegate.steps.http import http_reply, http_request
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.http.http_request import Request
from tidegate.steps.scope import Scope

Send = Callable[[Request], Awaitable[Reply]]
_MOST_GRANTS = 10_000
# A token is renewed early, so that it does not expire on its way.
_EARLY_SHARE, _EARLY_SECONDS = 0.1, 30


class Grant(NamedTuple):
    url: URL
    client_id: str
    client_secret: str
    scope: str
    caller_chose_host: bool

    @classmethod
    def of(cls, auth: Auth | None, scope: Scope) -> "Grant | None":
        if auth is None or auth.token_url is None:
            return None
        return cls(
            http_request.fill_url(auth.token_url, scope).with_user(None),
            scope.fill(auth.client_id or ""),
            scope.fill(auth.client_secret or ""),
            scope.fill(auth.scope or ""),
            http_request.caller_chooses_host(auth.token_url, scope),
        )

    def request(self, *, secret_in_form: bool = False) -> Request:
        fields = {"grant_type": "client_credentials"}
        if self.scope:
            fields["scope"] = self.scope
        if secret_in_form:
            fields |= {"client_id": self.client_id, "client_secret": self.client_secret}
        content_type, body = encoding.encode(fields, forms.URLENCODED)
        headers = CIMultiDict({"Content-Type": content_type, "Accept": "application/json"})
        request = Request("POST", self.url, headers, body, self.caller_chose_host, secret_body=True)
        if secret_in_form:
            return request
        return request.with_basic(quote_plus(self.client_id), quote_plus(self.client_secret))


class Token(NamedTuple):
    value: str
    renew_at: float


class _Issued(msgspec.Struct):
    access_token: str
    expires_in: float | None = None


class _LastFetch:
    """Holds the token or the failure with which the last fetch for one grant ended."""

    def __init__(self) -> None:
        self.fetching = asyncio.Lock()
        self.result: Token | StepFailed | None = None


class Tokens:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._latest = lru_cache(_MOST_GRANTS)(lambda _grant: _LastFetch())

    async def get(self, grant: Grant, send: Send, rejected: Token | None = None) -> Token:
        """Those who wait for a fetch share its result. If it is cancelled, the next takes over."""
        latest = self._latest(grant)
        seen = latest.result
        if isinstance(seen, Token) and seen is not rejected and self._clock() < seen.renew_at:
            return seen
        async with latest.fetching:
            result = latest.result
            if result is None or result is seen:
                try:
                    result = await self._fetch(grant, send)
                except StepFailed as failure:
                    result = failure.with_traceback(None)
                latest.result = result
        if isinstance(result, StepFailed):
            # The failure says nothing about this trigger, so it is always worth a retry.
            raise StepFailed(f"got no OAuth token: {result}", least_wait=result.least_wait)
        return result

    async def _fetch(self, grant: Grant, send: Send) -> Token:
        asked_at, request = self._clock(), grant.request()
        reply = await send(request)
        if reply.status in (400, 401):
            # RFC 6749 has every server take the secret by Basic, yet some read only the form.
            reply = await send(grant.request(secret_in_form=True))
        if not 200 <= reply.status < 300:
            detail = f": {http_reply.excerpt(reply)}" if reply.body else ""
            raise http_reply.failure(str(request), reply, retried=True, detail=detail)
        try:
            issued = msgspec.convert(reply.json(), _Issued, strict=False)
        except (ValueError, RecursionError) as error:
            # The reply itself stays out of the error: it may hold a token.
            raise StepFailed(f"the reply of {request} cannot be read: {error}") from None
        if not re.fullmatch(r"[ -~]+", issued.access_token):
            raise StepFailed(f"the access_token from {request} cannot be sent in a header")
        learned_secrets.note(issued.access_token)
        life = math.inf if issued.expires_in is None else issued.expires_in
        early = min(life * _EARLY_SHARE, _EARLY_SECONDS)
        return Token(issued.access_token, asked_at + life - early)
