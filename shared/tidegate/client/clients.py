"""Sends the calls that the methods describe, with blocking or with asyncio."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self, TypeVar

import httpx
import msgspec

from tidegate import replies
from tidegate.client.calls import Call, Event, Feed, Listing
from tidegate.client.methods import Methods
from tidegate.replies import ApiError

T = TypeVar("T")

_TIMEOUT = 90
_RECONNECT_SECONDS = 1


def transport_settings(url: str) -> dict[str, Any]:
    """Returns the arguments with which an httpx client reaches a gateway."""
    try:
        host = httpx.URL(url).host
    except httpx.InvalidURL as error:
        raise ApiError(0, f"{url} is not a gateway's address: {error}") from None
    return {
        "timeout": _TIMEOUT,
        # A proxy from the environment must not see the token on its way to this machine.
        "trust_env": host not in ("localhost", "127.0.0.1", "::1"),
        # Without trust_env, httpx would ignore SSL_CERT_FILE unless it gets this context.
        "verify": httpx.create_ssl_context(),
    }


class _Base(Methods):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def _settings(self, token: str) -> dict[str, Any]:
        headers = {b"Authorization": f"Bearer {token}".encode()}
        return {"base_url": self.url, "headers": headers, **transport_settings(self.url)}

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise ApiError(0, f"no answer from {self.url}: {error}") from None

    def _body(self, reply: httpx.Response) -> bytes:
        if not reply.is_success:
            raise self._refusal(reply.status_code, reply.content)
        return reply.content

    def _refusal(self, status: int, body: bytes) -> ApiError:
        try:
            detail = msgspec.json.decode(body, type=replies.Problem).detail
        except msgspec.DecodeError:
            detail = f"{self.url} answered {status}, and not as Tidegate does"
        return ApiError(status, detail)


class Client(_Base):
    def __init__(self, url: str, token: str) -> None:
        super().__init__(url)
        self._http = httpx.Client(**self._settings(token))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _answer(self, call: Call[T]) -> T:
        with self._reaching():
            return call.read(self._body(self._http.request(**call.request)))

    def _items(self, listing: Listing[T]) -> Iterator[T]:
        while listing.request:
            yield from self._answer(Call(listing.request, listing.read))

    def _events(self, feed: Feed) -> Iterator[Event]:
        while True:
            with (
                feed.outlasting_outages(),
                self._reaching(),
                self._http.stream(**feed.request) as reply,
            ):
                if reply.status_code != 200:
                    raise self._refusal(reply.status_code, reply.read())
                feed.begin()
                for chunk in reply.iter_bytes():
                    yield from feed.read(chunk)
            time.sleep(_RECONNECT_SECONDS)


class AsyncClient(_Base):
    """Has the methods of `Client`. Await them, or use `async for` on those that yield."""

    def __init__(self, url: str, token: str) -> None:
        super().__init__(url)
        self._http = httpx.AsyncClient(**self._settings(token))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def _answer(self, call: Call[T]) -> T:
        with self._reaching():
            return call.read(self._body(await self._http.request(**call.request)))

    async def _items(self, listing: Listing[T]) -> AsyncIterator[T]:
        while listing.request:
            for item in await self._answer(Call(listing.request, listing.read)):
                yield item

    async def _events(self, feed: Feed) -> AsyncIterator[Event]:
        while True:
            with feed.outlasting_outages(), self._reaching():
                async with self._http.stream(**feed.request) as reply:
                    if reply.status_code != 200:
                        raise self._refusal(reply.status_code, await reply.aread())
                    feed.begin()
                    async for chunk in reply.aiter_bytes():
                        for event in feed.read(chunk):
                            yield event
            await asyncio.sleep(_RECONNECT_SECONDS)
