"""The gateway's side of the projection: keeps its writer running, waits for it, reads it."""

import asyncio
import contextlib
import os
import sqlite3
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

import msgspec

from tidegate import streams
from tidegate.answers import Unavailable
from tidegate.service import Service
from tidegate.shared_read import SharedRead
from tidegate_gateway.projection import schema
from tidegate_gateway.projection.snapshot import Snapshot

T = TypeVar("T")

# A list may be a little old, but an id that was accepted has to be found.
_LIST_SECONDS, _FIND_SECONDS = 2.0, 10.0
_POLL_SECONDS = 0.01


class Behind(Exception):
    def __init__(self) -> None:
        super().__init__("status is still being projected from the log; ask again shortly")


class Projection:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._path = schema.database(service.settings.data / "projection")
        self._threads = threading.local()
        self._ends = SharedRead(self._read_ends)
        self._tick = SharedRead(self._poll)

    async def keep_writing(self) -> None:
        settings = self._service.settings
        while True:
            projector = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.projector"),
                stdin=asyncio.subprocess.PIPE,
                # Linux shares the CPU between sessions, and the gateway needs all of its own share.
                start_new_session=True,
                env=os.environ
                | {"TIDEGATE_SETTINGS": msgspec.json.encode(settings, enc_hook=str).decode()},
            )
            await projector.wait()
            await asyncio.sleep(0.3)

    def read(self, query: Callable[[Snapshot], T]) -> T:
        """On this thread: for reads of a few rows."""
        db = self._connection()
        db.execute("BEGIN")
        try:
            return query(Snapshot(db, self._service.catalog.current))
        finally:
            db.rollback()

    async def search(self, query: Callable[[Snapshot], T]) -> T:
        """Off the event loop, and as fresh as a short wait can make it."""
        await self.catch_up()
        return await asyncio.to_thread(self.read, query)

    async def find(self, query: Callable[[Snapshot], T | None]) -> T | None:
        """None only if the log does not have it either."""
        with contextlib.suppress(Behind):
            if (found := self.read(query)) is not None:
                return found
        complete = await self.catch_up(_FIND_SECONDS)
        found = self.read(query)
        if found is None and not complete:
            raise Behind
        return found

    async def catch_up(self, seconds: float = _LIST_SECONDS) -> bool:
        """Whether the projection now holds all that the log held at the call."""
        try:
            starting = self.positions()[0] < 0
            async with asyncio.timeout(_FIND_SECONDS if starting else seconds):
                ends = await self._ends()
                positions = self.positions()
                while positions[0] < ends[0] or positions[1] < ends[1]:
                    positions = await self._tick()
        except (TimeoutError, Unavailable):
            return False
        return True

    async def lag(self) -> int:
        """How many events it has yet to read."""
        ends = await self._ends()
        return sum(max(end - read, 0) for end, read in zip(ends, self.positions(), strict=False))

    async def changed(self, since: tuple[int, ...]) -> None:
        while await self._tick() == since:
            pass

    def positions(self) -> tuple[int, ...]:
        """How far the trigger, run and definitions streams have been read."""
        try:
            read = self._connection().execute("SELECT triggers, runs FROM meta").fetchone()
        except Behind:
            read = (-1, -1)
        return (*read, self._service.catalog.current.revision)

    async def _poll(self) -> tuple[int, ...]:
        await asyncio.sleep(_POLL_SECONDS)
        return self.positions()

    async def _read_ends(self) -> tuple[int, int]:
        log = self._service.log
        await self._service.catalog.catch_up()
        return await log.end(streams.TRIGGERS), await log.end(streams.RUNS)

    def _connection(self) -> sqlite3.Connection:
        identity = schema.identity(self._path)
        if identity is None or not self._service.catalog.loaded.is_set():
            raise Behind
        if getattr(self._threads, "identity", None) != identity:
            self._threads.db, self._threads.identity = self._open(), identity
        db: sqlite3.Connection = self._threads.db
        return db

    def _open(self) -> sqlite3.Connection:
        with contextlib.suppress(sqlite3.DatabaseError):
            db = sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True, isolation_level=None)
            db.row_factory = sqlite3.Row
            found = db.execute("SELECT user_version, log_id FROM pragma_user_version, meta")
            if tuple(found.fetchone()) == (schema.FORMAT, self._service.connection.log_id):
                return db
        raise Behind
