"""Reads a request's body in bounded memory: unpacked, counted, and on disk once it is large."""

import asyncio
import contextlib
import io
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from msgspec import structs

from tidegate.basics.units import MIB
from tidegate.model.events import TriggerReceived
from tidegate.store.objects import INLINE_LIMIT
from tidegate_gateway.http.asgi import Receive
from tidegate_gateway.http.problems import HttpError

# With this `wbits` value, zlib accepts both the gzip and the zlib header.
_EITHER_HEADER = 32 + zlib.MAX_WBITS
_PACKED = ("gzip", "x-gzip", "deflate")


class Body:
    def __init__(self, spool: Path, limit: int, keep_packed: bool = False) -> None:
        self.size = 0
        self.unpacked = False
        self.inline = b""
        self.file: IO[bytes] | None = None
        self._spool = spool
        self._limit = limit
        self._packed = Body(spool, limit) if keep_packed else None

    async def read(self, receive: Receive, length: str | None, encoding: str) -> None:
        declared = int(length) if length else None
        self.unpacked = encoding.strip().lower() in _PACKED
        self._check_size(declared or 0)
        unpacker = _Unpacker() if self.unpacked else None
        received, more = 0, True
        # Stopping at Content-Length saves granian's closing message, which costs as much as a body.
        while more and received != declared:
            message = await receive()
            if message["type"] != "http.request":
                raise HttpError(400, "the connection closed before the end of the body")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            received += len(chunk)
            self._check_size(received)
            if unpacker is None:
                self.add(chunk)
                continue
            if self._packed:
                self._packed.add(chunk)
            for piece in unpacker.feed(chunk):
                self.add(piece)
                await asyncio.sleep(0)
        if declared is not None and received != declared:
            raise HttpError(400, "the body is shorter than its Content-Length")
        if unpacker and received and not unpacker.complete:
            raise HttpError(400, "the compressed body is cut short")

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._check_size(self.size)
        if self.size <= INLINE_LIMIT:
            self.inline += chunk
            return
        try:
            if self.file is None:
                self.file = tempfile.TemporaryFile(dir=self._spool)  # noqa: SIM115
                chunk, self.inline = self.inline + chunk, b""
            self.file.write(chunk)
            self.file.flush()
        except OSError as error:
            raise HttpError(503, f"cannot buffer the body: {error.strerror}") from None

    def open(self) -> IO[bytes]:
        return self.file or io.BytesIO(self.inline)

    def packed(self) -> bytes:
        """Returns the compressed bytes as they were sent, or nothing if they were not kept."""
        if not (self.unpacked and self._packed):
            return b""
        file = self._packed.open()
        file.seek(0)
        return file.read()

    def replace(self, event: TriggerReceived, content: bytes) -> TriggerReceived:
        self.close()
        self.size, self.inline, self.file = 0, b"", None
        self.add(content)
        return self.within(event)

    def within(self, event: TriggerReceived) -> TriggerReceived:
        name = event.trigger_id if self.file else None
        return structs.replace(event, size=self.size, body=self.inline, object=name)

    def close(self) -> None:
        if self._packed:
            self._packed.close()
        if self.file:
            with contextlib.suppress(OSError):
                self.file.close()

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise HttpError(413, f"the body is larger than max_body, which is {self._limit} bytes")


class _Unpacker:
    def __init__(self) -> None:
        self._stream = zlib.decompressobj(_EITHER_HEADER)

    @property
    def complete(self) -> bool:
        return self._stream.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Unpacks in pieces, so that a small body that expands to gigabytes is stopped early."""
        piece = b""
        while data or (len(piece) == MIB and not self._stream.eof):
            if self._stream.eof:
                # A gzip file may consist of several compressed members, one after the other.
                self._stream = zlib.decompressobj(_EITHER_HEADER)
            try:
                piece = self._stream.decompress(data, MIB)
            except zlib.error as error:
                detail = f"the body does not match its Content-Encoding ({error})"
                raise HttpError(400, detail) from None
            yield piece
            data = self._stream.unused_data or self._stream.unconsumed_tail


async def skip(receive: Receive) -> None:
    """Drains a body briefly before a refusal: many clients read nothing until all is sent."""
    with contextlib.suppress(TimeoutError, HttpError):
        async with asyncio.timeout(2):
            while (await asyncio.wait_for(receive(), 0.2)).get("more_body"):
                pass
