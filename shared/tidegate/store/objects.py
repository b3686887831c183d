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

from tidegate.basics.ids import short_id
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


PURGED = "Failed to read file from storage: it is past `payload_retention`"
ERASED = "The trigger has been erased"


class Gone(Exception):
    def __init__(self, why: str = PURGED) -> None:
        super().__init__(why)


class Objects:
    def __init__(self, log: Log, bucket: str | None = None) -> None:
        self._log = log
        self._bucket = bucket

    def _place(self, name: str) -> tuple[str, str]:
        """Returns the bucket and its stream. Only the name of a copy has a dot."""
        bucket = self._bucket or (streams.COPY_BUCKET if "." in name else streams.PAYLOAD_BUCKET)
        return bucket, streams.bucket_stream(bucket)

    def _store(self, name: str) -> ObjectStore:
        return ObjectStore(*self._place(name), self._log.client.jetstream(timeout=TIMEOUT))

    async def put(self, name: str, file: IO[bytes]) -> None:
        file.seek(0)
        meta = ObjectMeta(name=name, options=ObjectMetaOptions(max_chunk_size=_CHUNK))
        upload = asyncio.create_task(
            self._store(name).put(name, cast(io.BufferedIOBase, file), meta)
        )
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
        bucket, stream = self._place(name)
        return self._chunks(stream, f"$O.{bucket}.C.{info.nuid}", info.chunks or 0)

    async def _info(self, name: str) -> ObjectInfo | None:
        with as_unavailable(), contextlib.suppress(NotFoundError):
            return await self._store(name).get_info(name)
        return None

    async def _chunks(self, stream: str, subject: str, left: int) -> AsyncIterator[bytes]:
        after = 0
        while left:
            entries = await self._log.read(stream, subject, after, _CHUNKS_PER_READ)
            if not entries:
                raise Gone
            for entry in entries:
                yield entry.data
            after, left = entries[-1].seq, left - len(entries)

    async def drop(self, name: str) -> None:
        """Purges the object: nats-py's delete() leaves a marker, and fails on a full store."""
        if (info := await self._info(name)) is None:
            return
        bucket, stream = self._place(name)
        end = await self._log.end(stream)
        key = base64.urlsafe_b64encode(name.encode()).decode()
        await self._log.purge(stream, end, f"$O.{bucket}.C.{info.nuid}")
        await self._log.purge(stream, end, f"$O.{bucket}.M.{key}")

    async def erase(self, name: str) -> None:
        """Overwrites the chunks. A purge leaves them in the files, out of an erasure's reach."""
        if info := await self._info(name):
            bucket, stream = self._place(name)
            async for chunk in self._log.read_all(stream, f"$O.{bucket}.C.{info.nuid}"):
                await self._log.delete(stream, chunk.seq, erase=True)
            await self.drop(name)

    async def copy(self, name: str, to: str) -> None:
        await self.put(to, io.BytesIO(await self.get(name)))

    async def with_own_body(self, delivery: TriggerReceived) -> TriggerReceived:
        """Gives an awaited delivery a copy of its large body, which lasts as long as its waiter."""
        if delivery.object is None:
            return delivery
        name = f"{delivery.trigger_id}.{short_id()}"
        await self.copy(delivery.object, name)
        return replace(delivery, object=name)

    async def attach(self, event: TriggerReceived, body: bytes) -> TriggerReceived:
        """Returns the trigger with this body. A large body is first stored as an object."""
        if len(body) <= INLINE_LIMIT:
            return replace(event, size=len(body), body=body, object=None)
        # To store it again would purge the chunks that a runner may be reading.
        if await self._info(event.trigger_id) is None:
            await self.put(event.trigger_id, io.BytesIO(body))
        return replace(event, size=len(body), body=b"", object=event.trigger_id)
