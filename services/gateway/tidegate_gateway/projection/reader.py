"""Reads the projection for the gateway, waits for it to catch up, and keeps the projector alive."""

import asyncio
import contextlib
import sqlite3
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

import structlog

from tidegate.service.life_cycle import Service
from tidegate.store import streams, troubles
from tidegate.store.errors import Unavailable
from tidegate.store.shared_read import SharedRead
from tidegate.store.troubles import Holdup, Trouble
from tidegate_gateway.projection import audit, files, schema
from tidegate_gateway.projection.snapshot import Snapshot

T = TypeVar("T")

# A list may be a little old, but an id that was accepted has to be found.
_LIST_SECONDS, _FIND_SECONDS = 2.0, 10.0
_POLL_SECONDS = 0.01
_HEALTHY_AFTER = 5.0
_TROUBLE = "cannot project status"
_ADVICE = "look at the disk of the gateway's data folder; triggers are accepted and run meanwhile"

logger = structlog.get_logger()


class Behind(Exception):
    def __init__(self) -> None:
        held_up = (str(trouble) for trouble in troubles.lasting() if trouble.what == _TROUBLE)
        usual = "status is still being projected from the log; ask again shortly"
        super().__init__(next(held_up, usual))


class Projection:
    def __init__(self, service: Service) -> None:
        files.check_sqlite()
        self._service = service
        self._path = schema.database(service.settings.data / "projection")
        self._threads = threading.local()
        self._ends = SharedRead(self._read_ends)
        self._tick = SharedRead(self._poll)

    async def keep_writing(self) -> None:
        holdup = Holdup()
        while True:
            projector = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.projector_main"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                # Linux shares the CPU by session, so a new one leaves the gateway its full share.
                start_new_session=True,
                env=self._service.settings.for_a_child(),
            )
            assert projector.stdout
            timer = asyncio.get_running_loop().call_later(_HEALTHY_AFTER, holdup.set, None)
            cause = (await projector.stdout.read()).decode(errors="replace").strip()
            await projector.wait()
            timer.cancel()
            holdup.set(Trouble(_TROUBLE, cause, _ADVICE) if cause else None)
            await asyncio.sleep(1 if cause else 0.3)

    def read(self, query: Callable[[Snapshot], T]) -> T:
        """Runs the query on the calling thread, so on the event loop it should read few rows."""
        db, service = self._connection(), self._service
        try:
            db.execute("BEGIN")
            return query(Snapshot(db, service.catalog.current, service.connection.troubles.current))
        except sqlite3.DatabaseError as error:
            raise self._failed(error, self._threads.identity) from None
        finally:
            db.rollback()

    def _failed(self, error: sqlite3.DatabaseError, identity: int) -> Exception:
        if not files.is_damage(error):
            return error
        # The projector may never touch the damaged page, but it rebuilds a file that has gone.
        if schema.identity(self._path) == identity:
            logger.warning("projection_damaged", error=str(error))
            files.remove(self._path)
        return Behind()

    async def search(self, query: Callable[[Snapshot], T]) -> T:
        """Waits briefly for the projection to catch up, then runs the query in a thread."""
        await self.catch_up()
        return await asyncio.to_thread(self.read, query)

    async def find(self, query: Callable[[Snapshot], T | None]) -> T | None:
        """Returns None only if the log lacks the item too. Raises Behind if that is unsure."""
        with contextlib.suppress(Behind):
            if (found := self.read(query)) is not None:
                return found
        complete = await self._is_audited() and await self.catch_up(_FIND_SECONDS)
        found = self.read(query)
        if found is None and not complete:
            raise Behind
        return found

    async def _is_audited(self) -> bool:
        """Waits until any loss of the log's end is handled. Until then, positions mislead."""
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_FIND_SECONDS):
                with contextlib.suppress(Behind):
                    log = self._service.log
                    while await audit.cut_short(log, self.read(lambda view: audit.marks(view.db))):
                        await asyncio.sleep(10 * _POLL_SECONDS)
                return True
        return False

    async def catch_up(self, seconds: float = _LIST_SECONDS) -> bool:
        """Waits until the projection holds all that the log holds now. Returns False if not."""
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
        """Returns how many events the projector has yet to read."""
        ends = await self._ends()
        return sum(max(end - read, 0) for end, read in zip(ends, self.positions(), strict=False))

    async def stands_still(self) -> bool:
        """Tells whether the projector has events to read, and reads none for a while."""
        before = self.positions()[:2]
        return before[0] >= 0 and not await self.catch_up() and self.positions()[:2] == before

    async def changed(self, since: tuple[int, ...]) -> None:
        while await self._tick() == since and not self._service.stopping.is_set():
            pass

    def positions(self) -> tuple[int, ...]:
        """Returns how far the trigger, run and definitions streams have been read."""
        try:
            read = self.read(lambda v: v.db.execute("SELECT triggers, runs FROM meta").fetchone())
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
            self._threads.db, self._threads.identity = self._open(identity), identity
        db: sqlite3.Connection = self._threads.db
        return db

    def _open(self, identity: int) -> sqlite3.Connection:
        try:
            db = sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True, isolation_level=None)
            db.row_factory = sqlite3.Row
            found = db.execute("SELECT user_version, log_id FROM pragma_user_version, meta")
            if tuple(found.fetchone()) == (schema.FORMAT, self._service.connection.log_id):
                return db
        except sqlite3.DatabaseError as error:
            self._failed(error, identity)
        raise Behind
