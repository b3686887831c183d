"""Builds and validates the response that a flow gives to a webhook's sender."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tidegate.basics.units import KIB
from tidegate.bodies import encoding

# A response travels to the gateway in one broker message, which may take 1 MiB.
MAX_SIZE = 1000 * KIB
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_INVALID_IN_VALUE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_FRAMING_HEADERS = ("connection", "content-length", "transfer-encoding", "keep-alive", "upgrade")
# These headers stop scripts: a response may echo a sender's text on the admin API's origin.
_GUARDS = {"x-content-type-options": "nosniff", "content-security-policy": "sandbox allow-forms"}


class Response(Struct):
    status: int
    headers: dict[str, str]
    body: bytes


def build(status: int, headers: Mapping[str, object], body: Any) -> Response:
    """Sends bytes as they are, and encodes other bodies by Content-Type, or as text or JSON."""
    if not isinstance(status, int) or not 200 <= status <= 599:
        raise ValueError("a reply's status must be from 200 to 599")
    given = {name.lower(): str(value).strip(" \t") for name, value in headers.items()}
    for name, value in given.items():
        if not HEADER_NAME.fullmatch(name) or _INVALID_IN_VALUE.search(value):
            raise ValueError(f"the header {name!r} has a line break or another invalid character")
    kind = given.get("content-type", "")
    if body is None or status in (204, 304):
        kind, content = kind or "text/plain", b""
    elif isinstance(body, bytes):
        kind, content = kind or "application/octet-stream", body
    else:
        kind, content = encoding.encode(body, kind)
    if len(content) + len(str(given).encode()) > MAX_SIZE:
        raise ValueError("a reply may take at most 1000 KiB")
    kept = {name: value for name, value in given.items() if name not in _FRAMING_HEADERS}
    return Response(int(status), {**_GUARDS, **kept, "content-type": kind}, content)
