"""Lets pages from a webhook's `cors` origins call it, and read its replies and refusals."""

from typing import Any

from tidegate.project import origins
from tidegate.project.definitions import Webhook
from tidegate_gateway.http.asgi import Send
from tidegate_gateway.http.incoming import Incoming

# Chromium keeps a preflight's answer for no longer than this.
_PREFLIGHT_SECONDS = 7200


def allowing(webhook: Webhook, request: Incoming, send: Send) -> Send:
    """Returns a `send` that adds the headers, in place of any that a flow's response has."""
    added = {
        name.encode(): value.encode("latin-1") for name, value in _headers(webhook, request).items()
    }

    async def sending(message: dict[str, Any]) -> None:
        if message["type"] == "http.response.start":
            kept = [header for header in message["headers"] if header[0] not in added]
            message["headers"] = [*kept, *added.items(), (b"vary", b"Origin")]
        await send(message)

    return sending


def _headers(webhook: Webhook, request: Incoming) -> dict[str, str]:
    listed, origin = set(map(origins.as_browsers_send, webhook.cors)), request.headers.get("origin")
    if origin and origin in listed:
        # `navigator.sendBeacon` always asks for this. No cookie is read or stored.
        headers = {"allow-origin": origin, "allow-credentials": "true"}
    elif origins.ANY in listed:
        headers = {"allow-origin": origins.ANY}
    else:
        return {}
    if request.method == "OPTIONS":
        headers["allow-methods"] = ", ".join(webhook.allowed_methods)
        headers["allow-headers"] = request.headers.get("access-control-request-headers", "")
        headers["max-age"] = str(_PREFLIGHT_SECONDS)
    else:
        headers["expose-headers"] = "Tidegate-Trigger-Id, Retry-After"
    return {f"access-control-{name}": value for name, value in headers.items() if value}
