"""Stores bodies and definitions too large for one event. An object is stored before its event."""

import asyncio
import base64
import contextlib
import io
from collections.abc import AsyncIterator
from typing import IO, cast

from msgspec.structs import replace
from nats.js.api import ObjectInfo, ObjectMeta, ObjectMetaOptions
from nats.js.errors import NotFoundError
from nats.js.object_store import ObjectStore

from tidegate.basics.units import KIB
from tidegate.model.events import TriggerReceived
from tidegate.store import streams
from tidegate.store.errors import as_unavailable
from tidegate.store.log import TIMEOUT, Log

# Larger bodies go to the object store, so that a run of 100 triggers is a small read.
INLINE_LIMIT = 64 * KIB
_CHUNK = 256 * KIB
_CHUNKS_PER_READ = 8
_PROGRESS_CHECK = 0.25


class Gone(Exception):
    def __init__(self) -> None:
        super().__init__("Failed to read file from storage")


class Objects:
    def __init__(self, log: Log, bucket: str = streams.PAYLOAD_BUCKET) -> None:
        self._log = log
        self._bucket = bucket
        self._stream = streams.bucket_stream(bucket)

    def _store(self) -> ObjectStore:
        return ObjectStore(self._bucket, self._stream, self._log.client.jetstream(timeout=TIMEOUT))

    async def put(self, name: str, file: IO[bytes]) -> None:
        file.seek(0)
        meta = ObjectMeta(name=name, options=ObjectMetaOptions(max_chunk_size=_CHUNK))
        upload = asyncio.create_task(self._store().put(name, cast(io.BufferedIOBase, file), meta))
        upload.add_done_callback(lambda task: task.cancelled() or task.exception())
        # After a timeout nats-py waits as long again to clean up; the sender need not.
        position, stalled = -1, 0.0
        while not (await asyncio.wait([upload], timeout=_PROGRESS_CHECK))[0]:
            stalled = stalled + _PROGRESS_CHECK if file.tell() == position else 0
            position = file.tell()
            if stalled >= TIMEOUT:
                raise self._log.no_answer()
        if isinstance(upload.exception(), TimeoutError):
            raise self._log.no_answer()
        with as_unavailable():
            upload.result()

    async def get(self, name: str) -> bytes:
        return b"".join([chunk async for chunk in await self.open(name)])

    async def open(self, name: str) -> AsyncIterator[bytes]:
        """Reads the chunks as plain messages: nats-py's get() hangs if they were purged."""
        if (info := await self._info(name)) is None:
            raise Gone
        return self._chunks(f"$O.{self._bucket}.C.{info.nuid}", info.chunks or 0)

    async def _info(self, name: str) -> ObjectInfo | None:
        with as_unavailable(), contextlib.suppress(NotFoundError):
            return await self._store().get_info(name)
        return None

    async def _chunks(self, subject: str, left: int) -> AsyncIterator[bytes]:
        after = 0
        while left:
            entries = await self._log.read(self._stream, subject, after, _CHUNKS_PER_READ)
            if not entries:
                raise Gone
            for entry in entries:
                yield entry.data
            after, left = entries[-1].seq, left - len(entries)

    async def drop(self, name: str) -> None:
        """Purges the object: nats-py's delete() leaves a marker, and fails on a full store."""
        if (info := await self._info(name)) is None:
            return
        end = await self._log.end(self._stream)
        key = base64.urlsafe_b64encode(name.encode()).decode()
        await self._log.purge(self._stream, end, f"$O.{self._bucket}.C.{info.nuid}")
        await self._log.purge(self._stream, end, f"$O.{self._bucket}.M.{key}")

    async def attach(self, event: TriggerReceived, body: bytes) -> TriggerReceived:
        """Returns the trigger with this body. A large body is first stored as an object."""
        if len(body) <= INLINE_LIMIT:
            return replace(event, size=len(body), body=body, object=None)
        await self.put(event.trigger_id, io.BytesIO(body))
        return replace(event, size=len(body), body=b"", object=event.trigger_id)
