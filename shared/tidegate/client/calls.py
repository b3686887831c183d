"""Describes a request and how to read its reply, without sending or waiting for anything."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar
from urllib.parse import quote

import msgspec

from tidegate.replies import ApiError, Page

T = TypeVar("T")
# This holds the arguments of httpx's `request`.
Request = dict[str, Any]
_Fraction = Callable[[str], object] | None
Event = tuple[str, dict[str, Any]]


@dataclass
class Call(Generic[T]):
    request: Request
    read: Callable[[bytes], T]

    @classmethod
    def of(cls, request: Request, kind: type[T], fraction: _Fraction = None) -> Self:
        return cls(request, lambda body: decode(body, kind, fraction))


@dataclass
class Listing(Generic[T]):
    """Follows a list's cursor. `request` asks for the next page, and is None after the last."""

    request: Request | None
    kind: type[Page[T]]

    @classmethod
    def of(cls, kind: type[Page[T]], *route: str, **filters: object) -> Self:
        params = {name: value for name, value in filters.items() if value is not None}
        return cls(request_to("GET", *route, params=params), kind)

    def read(self, body: bytes) -> list[T]:
        page = decode(body, self.kind)
        if self.request and page.next is not None:
            self.request["params"]["cursor"] = page.next
        else:
            self.request = None
        return page.items


class Feed:
    """Reads server-sent events, and keeps their position from one connection to the next."""

    def __init__(self, params: dict[str, str | None], after: str | None) -> None:
        self._params = params
        self._after = after
        self._position = after or ""
        self._has_connected = False
        self._rest = b""

    @property
    def request(self) -> Request:
        headers = {"Last-Event-ID": self._after} if self._after else {}
        return request_to("GET", "events", params=self._params, headers=headers)

    def begin(self) -> None:
        # What the last connection left unfinished comes again.
        self._has_connected, self._rest, self._position = True, b"", self._after or ""

    def read(self, chunk: bytes) -> Iterator[Event]:
        # httpx's `iter_lines` would also split at the U+2028 and U+0085 within JSON.
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            name, _, value = line.decode().removesuffix("\r").partition(": ")
            if name == "id":
                self._position = value
            elif name == "data":
                self._after = self._position
                yield self._position, msgspec.json.decode(value)
            elif not (name or value):
                self._after = self._position

    @contextlib.contextmanager
    def outlasting_outages(self) -> Iterator[None]:
        """A gateway that has never answered is more likely a wrong address than an outage."""
        try:
            yield
        except ApiError as error:
            if not self._has_connected or 0 < error.status < 500:
                raise


def request_to(method: str, *route: str, **options: object) -> Request:
    path = "/api/" + "/".join(quote(part, safe="") for part in route)
    return {"method": method, "url": path, **options}


def decode(body: bytes, kind: type[T], fraction: _Fraction = None) -> T:
    """`fraction` reads those that lie in fields without a type, which are otherwise floats."""
    try:
        return msgspec.json.Decoder(kind, float_hook=fraction).decode(body)
    except msgspec.DecodeError as error:
        raise ApiError(0, f"the answer is not one of Tidegate's: {error}") from None
