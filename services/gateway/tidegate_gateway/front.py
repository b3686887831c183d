"""Routes each request: senders go straight to their handlers, others through the access gate."""

import re
from collections.abc import Awaitable
from string import punctuation
from typing import Any
from urllib.parse import quote

from tidegate.store.errors import Unavailable
from tidegate.store.live_catalog import LiveCatalog
from tidegate_gateway.access.gate import Gate
from tidegate_gateway.http import asgi
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress import hooks, url_triggers

_OPEN = ("/healthz", "/readyz", "/sign-in")
_STATIC = re.compile(r"/static/\w+\.\w+")
_PAGES = ("", "flows", "webhooks", "topics", "runs", "triggers", "search", "failures", "acts")


class Front:
    def __init__(
        self,
        webhooks: hooks.Hooks,
        urls: url_triggers.UrlTriggers,
        app: Any,
        gate: Gate,
        catalog: LiveCatalog,
    ) -> None:
        self._hooks = webhooks
        self._urls = urls
        self._app = app
        self._gate = gate
        self._catalog = catalog

    def __call__(
        self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send
    ) -> Awaitable[None]:
        if scope["path"].startswith(hooks.PREFIX):
            return self._hooks(scope, receive, send)
        if scope["path"] in url_triggers.PATHS:
            return self._urls(scope, receive, send)
        return self._guarded(scope, receive, send)

    async def _guarded(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        path = scope["path"]
        scope["zone"] = self._catalog.current.timezone
        if not (path in _OPEN or _STATIC.fullmatch(path)):
            try:
                scope["access"] = await self._gate.admit(
                    self._catalog.current, scope["method"], dict(scope["headers"])
                )
            except HttpError as refusal:
                return await asgi.refuse(send, refusal)
            except Unavailable as error:
                return await asgi.refuse(send, HttpError(503, str(error)))
            if scope["access"] is None:
                return await self._turn_away(path, scope["query_string"], send)
        # Clients write `?flow=&status=` for "any", but Litestar would try to convert empty values.
        pairs = scope["query_string"].split(b"&")
        scope["query_string"] = b"&".join(pair for pair in pairs if pair.partition(b"=")[2])
        await self._app(scope, receive, send)

    async def _turn_away(self, path: str, query: bytes, send: asgi.Send) -> None:
        first = path.lstrip("/").partition("/")[0]
        if first in _PAGES:
            asked = f"{path}?{quote(query, safe=punctuation)}" if query else path
            back = "" if asked == "/" else f"?to={quote(asked, safe='')}"
            await asgi.reply(send, 303, headers={"Location": f"/sign-in{back}"})
        elif first in ("api", "metrics", "sign-out"):
            await asgi.refuse(
                send,
                HttpError(401, "the token is wrong or missing; send it as Authorization: Bearer"),
            )
        else:
            await asgi.refuse(send, HttpError(404, "there is nothing at this address"))
