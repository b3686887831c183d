"""Replies in plain ASGI at the addresses that senders call, as Litestar would halve their rate."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from tidegate_gateway.http import problems

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]

_JSON = [(b"content-type", b"application/json")]


async def reply(
    send: Send,
    status: int,
    body: bytes = b"",
    headers: Mapping[str, str] | None = None,
    trigger_id: str | None = None,
) -> None:
    encoded = _JSON
    if headers is not None:
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    if trigger_id:
        encoded = [*encoded, (b"tidegate-trigger-id", trigger_id.encode())]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})


async def refuse(send: Send, refusal: problems.HttpError) -> None:
    headers = {"Content-Type": problems.MEDIA_TYPE, **refusal.headers}
    await reply(send, refusal.status, refusal.body, headers)
