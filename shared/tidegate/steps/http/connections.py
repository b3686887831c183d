"""Sends one request and reads its reply, over connections that all cycles of a worker share."""

import asyncio
import gzip
import io
import os
import ssl
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import aiohttp
import certifi
from aiohttp import ClientSession
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict, CIMultiDictProxy
from propcache import cached_property

from tidegate.basics.units import KIB, MIB
from tidegate.bodies import forms
from tidegate.steps.errors import StepFailed
from tidegate.steps.http.http_reply import Reply
from tidegate.steps.http.http_request import Request
from tidegate.steps.http.proxies import Proxies, Proxy

MAX_REPLY = 32 * MIB
_TOO_LARGE = "the reply is larger than 32 MiB"
_MAX_COMPRESSIONS = 4
_MAX_HEADER, _MAX_HEADERS = 64 * KIB, 500
_SAFE_TO_REPEAT = ("GET", "HEAD", "OPTIONS", "PUT", "DELETE")
# Servers close an idle connection after 2 s or more, and a POST that meets that cannot go again.
_KEEP_SECONDS = 1
_TURNS_TO_SEE_A_CLOSE = 5
_UNREACHABLE = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError)


class _Dropped(Exception):
    """The connection ended before the reply began."""


class Connections:
    """Holds a worker's connections, which belong to the event loop that runs when it is made."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.proxies = Proxies(environment)
        self._authorities = environment.get("SSL_CERT_FILE"), environment.get("SSL_CERT_DIR")
        # While one is under way, the loop is running.
        self._exchanges = 0
        self._pooled = _session(_Connector(keepalive_timeout=_KEEP_SECONDS))
        self._unpooled = _session(_Connector(force_close=True))

    async def close(self) -> None:
        await self._pooled.close()
        await self._unpooled.close()

    async def exchange(
        self, request: Request, pinned: list[str], log: Callable[[str], None]
    ) -> Reply:
        """Sends the request, to the first reachable of the `pinned` addresses if there are any."""
        proxy = self.proxies.choose(request.url)
        # The loop stands still between cycles, and has yet to see what servers closed meanwhile.
        for _ in range(0 if self._exchanges else _TURNS_TO_SEE_A_CLOSE):
            await asyncio.sleep(0)
        self._exchanges += 1
        try:
            try:
                return await self._reach(self._pooled, request, pinned, proxy)
            except _Dropped as dropped:
                if request.method not in _SAFE_TO_REPEAT:
                    raise
                log(f"{request} goes again on a new connection: {dropped}")
                return await self._reach(self._unpooled, request, pinned, proxy)
        except (_Dropped, aiohttp.ClientError, OSError, ValueError) as error:
            route = f" through {proxy}" if proxy else ""
            raise StepFailed(f"{request} failed{route}: {_cause(error)}") from None
        finally:
            self._exchanges -= 1

    async def _reach(
        self, session: ClientSession, request: Request, pinned: list[str], proxy: Proxy | None
    ) -> Reply:
        for address in pinned[:-1]:
            try:
                return await self._send(session, request, address, proxy)
            except _UNREACHABLE:
                continue
        return await self._send(session, request, pinned[-1] if pinned else None, proxy)

    async def _send(
        self, session: ClientSession, request: Request, address: str | None, proxy: Proxy | None
    ) -> Reply:
        url, headers, name = request.url, request.headers, None
        if address:
            headers = headers.copy()
            headers.setdefault("Host", url.host_port_subcomponent or "")
            # The pool keeps connections apart by this name, which the certificate must have.
            url, name = url.with_host(address), url.raw_host
        encrypted = url.scheme == "https" or (proxy and proxy.url.scheme == "https")
        async with session.request(
            request.method,
            url,
            headers=headers,
            data=request.body or None,
            allow_redirects=False,
            proxy=proxy.url if proxy else None,
            ssl=self._tls if encrypted else True,
            server_hostname=name,
        ) as response:
            if proxy and response.status == 407:
                raise ConnectionError("the proxy answered 407")
            return await _read(response)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        file, folder = self._authorities
        try:
            context = ssl.create_default_context(cafile=file or None, capath=folder or None)
        except OSError as error:
            raise StepFailed(f"SSL_CERT_FILE names {file}, which cannot be used: {error}") from None
        if not (file or folder):
            # Some installations of Python, as on macOS, find no authorities on the system.
            context.load_verify_locations(certifi.where())
        return context


class _Protocol(ResponseHandler):
    def data_received(self, data: bytes) -> None:
        # Some servers send a body after a 204. If aiohttp got both at once, it would lose the
        # reply over that, and a request that has succeeded would be retried.
        if data.startswith((b"HTTP/1.1 204", b"HTTP/1.0 204")):
            head, end, data = data.partition(b"\r\n\r\n")
            super().data_received(head + end)
        super().data_received(data)


class _Connector(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        # A flow's concurrency is the limit. A second one here would use up the steps' timeouts.
        super().__init__(limit=0, **options)
        protocol: type[ResponseHandler] = _Protocol
        self._factory = partial(protocol, loop=asyncio.get_running_loop())


def _session(connector: _Connector) -> ClientSession:
    return ClientSession(
        connector=connector,
        headers={"User-Agent": "Tidegate", "Accept-Encoding": "gzip"},
        skip_auto_headers=["Content-Type"],
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,
        max_line_size=_MAX_HEADER,
        max_field_size=_MAX_HEADER,
        max_headers=_MAX_HEADERS,
        middlewares=[_report_drop],
    )


async def _report_drop(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Left to itself, aiohttp would repeat the request on another kept connection."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ServerDisconnectedError, OSError) as error:
        how = "was closed" if isinstance(error, aiohttp.ServerDisconnectedError) else "broke"
        reason = f" ({_cause(error)})" if isinstance(error, OSError) else ""
        raise _Dropped(f"the connection {how} before the reply came{reason}") from None


async def _read(response: aiohttp.ClientResponse) -> Reply:
    received = io.BytesIO()
    async for chunk in response.content.iter_any():
        received.write(chunk)
        if received.tell() > MAX_REPLY:
            raise ValueError(_TOO_LARGE)
    headers: CIMultiDict[str] = CIMultiDict()
    for name, value in response.headers.items():
        earlier = f"{headers[name]}, " if name in headers else ""
        headers[name.lower()] = earlier + forms.readable(value)
    body = received.getvalue()
    if body and (codings := headers.get("Content-Encoding")):
        body = await asyncio.to_thread(_decompress, body, codings.lower().split(","))
    return Reply(response.status, CIMultiDictProxy(headers), body)


def _decompress(body: bytes, codings: list[str]) -> bytes:
    """No layer is unpacked past the limit, however small it is when packed."""
    if len(codings) > _MAX_COMPRESSIONS:
        raise ValueError(f"the reply is compressed more than {_MAX_COMPRESSIONS} times")
    for coding in map(str.strip, reversed(codings)):
        try:
            if coding in ("gzip", "x-gzip"):
                body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REPLY + 1)
            elif coding == "deflate":
                body = _inflate(body)
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(f"the reply is not valid {coding}: {error}") from None
        if len(body) > MAX_REPLY:
            raise ValueError(_TOO_LARGE)
    return body


def _inflate(body: bytes) -> bytes:
    # Some servers leave out zlib's header, whose first byte names the method 8.
    has_header = body[:1] and body[0] & 0x0F == 8
    stream = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    inflated = stream.decompress(body, MAX_REPLY + 1)
    if not stream.eof and len(inflated) <= MAX_REPLY:
        raise EOFError("it is cut short")
    return inflated


def _cause(error: BaseException) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError(certificate_error=refusal):
            reason = getattr(refusal, "verify_message", refusal)
            return f"the certificate is refused: {reason} (SSL_CERT_FILE names a private CA)"
        case aiohttp.ClientConnectorDNSError():
            return f"cannot resolve {error.host}: {error.os_error.strerror}"
        case aiohttp.ClientConnectorError():
            return f"cannot connect to {error.host}:{error.port}: {_cause(error.os_error)}"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {error.status}"
        case aiohttp.ClientResponseError():
            return f"the reply is not valid HTTP: {' '.join(error.message.split())}"
        case aiohttp.ClientPayloadError():
            return f"the reply broke off: {error}"
        # The number of a TLS error is not one of the system's.
        case OSError(errno=int(number)) if "SSL" not in str(error):
            return os.strerror(number)
    return str(error) or type(error).__name__
