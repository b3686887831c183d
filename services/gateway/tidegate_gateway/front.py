"""Sends each request to its handler. Whatever is not open to senders needs the admin token."""

import hmac
import os
from typing import Any

from tidegate_gateway import asgi, hooks, url_triggers
from tidegate_gateway.api.app import OPEN_PATHS
from tidegate_gateway.problems import Refuse


class Front:
    def __init__(
        self, webhooks: hooks.Hooks, urls: url_triggers.UrlTriggers, api: Any, admin_token: str
    ) -> None:
        self._hooks = webhooks
        self._urls = urls
        self._api = api
        self._admin_token = os.fsencode(admin_token)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        path = scope["path"]
        if path.startswith(hooks.PREFIX):
            await self._hooks(scope, receive, send)
        elif path in url_triggers.PATHS:
            await self._urls(scope, receive, send)
        elif path in OPEN_PATHS or self._is_admin(scope):
            # Clients write `?flow=&status=` for "any", which Litestar would try to convert.
            pairs = scope["query_string"].split(b"&")
            scope["query_string"] = b"&".join(pair for pair in pairs if pair.partition(b"=")[2])
            await self._api(scope, receive, send)
        elif path.startswith("/api"):
            await asgi.refuse(send, Refuse(401, "send the admin token as Authorization: Bearer"))
        else:
            await asgi.refuse(send, Refuse(404, "there is nothing at this address"))

    def _is_admin(self, scope: asgi.Scope) -> bool:
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._admin_token)
