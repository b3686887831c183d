"""Writes the projection, as a child process that starts and ends with its gateway."""

import asyncio
import contextlib
import fcntl
import os
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import structlog
import uvloop

from tidegate.model import subjects
from tidegate.service import process_log, process_starts
from tidegate.service.connection import Connection
from tidegate.service.settings import Settings
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Entry, Log
from tidegate.store.troubles import persist
from tidegate_gateway.projection import audit, files, schema, scrubbing, writer

logger = structlog.get_logger()

_BATCH = 1000
# This pause lets events share a transaction under load. The first after a lull does not wait.
_PAUSE = 0.04
_SWEEP_SECONDS = 0.5


async def _follow(
    log: Log,
    stream: str,
    after: int,
    add: Callable[[list[Entry], int], None],
    resumed: bool = False,
) -> None:
    """Returns if history was purged before it was read, as the tables must then be rebuilt."""
    async for entries, position in log.follow(stream, after, _BATCH):
        if stream == streams.RUNS and (after or resumed) and position - len(entries) > after:
            info = await persist("follow the log", partial(log.info, stream))
            if info.state.first_seq > after + 1:
                return
        add(entries, after := position)
        await asyncio.sleep(_PAUSE if len(entries) < _BATCH // 2 else 0)


async def _sweep_forever(log: Log, db: sqlite3.Connection) -> None:
    """A rebuild passes many erasures, and writes the file anew only once it has caught up."""
    while True:
        erased, swept = db.execute("SELECT erased, swept FROM meta").fetchone()
        if erased > swept:
            asking = partial(log.next, streams.RUNS, subjects.ERASURE_PROGRESS)
            read = db.execute("SELECT runs FROM meta").fetchone()[0]
            if await persist("follow the log", partial(asking, read)) is None:
                scrubbing.sweep(db)
        await asyncio.sleep(_SWEEP_SECONDS)


async def _until_deleted(path: Path) -> None:
    opened = schema.identity(path)
    while schema.identity(path) == opened:
        await asyncio.sleep(0.5)
    logger.warning("projection_deleted")


async def _project(settings: Settings) -> None:
    # Several gateways may share a data folder. One of their projectors writes, the others wait.
    lock = os.open(settings.folder() / "projector.lock", os.O_CREAT | os.O_RDWR, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX)
    connection = Connection("gateway", settings)
    path = schema.database(settings.folder("projection"))

    async def check(log: Log) -> None:
        if db := files.open_if_of(path, connection.log_id):
            with contextlib.closing(db):
                damaged = await audit.lost_end(log, db)
            if damaged:
                files.remove(path)

    connection.check, log = check, connection.log
    try:
        await connection.open_alone("projector")
        watching = asyncio.create_task(connection.watch())
        with contextlib.suppress(Unavailable):
            await process_starts.note(log, "projector")
        tables = writer.Writer(db := files.open_for_writing(path, connection.log_id))
        deleted = asyncio.create_task(_until_deleted(path))
        revision = await persist("follow the log", partial(log.end, streams.DEFINITIONS))
        jobs = (
            _follow(log, streams.DEFINITIONS, max(revision - 1, 0), tables.add_definitions),
            _follow(log, streams.TRIGGERS, tables.positions[0], tables.add_triggers),
            _follow(log, streams.RUNS, tables.positions[1], tables.add_runs, any(tables.positions)),
            audit.until_holes(log, db),
            _sweep_forever(log, db),
        )
        tasks = [watching, deleted, *map(asyncio.create_task, jobs)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
        if not deleted.done():
            files.remove(path)
    except sqlite3.DatabaseError as error:
        if files.is_damage(error):
            files.remove(path)
        raise


def _end_with_gateway() -> None:
    os.read(0, 1)
    os._exit(0)


async def _main() -> None:
    try:
        settings = Settings.from_the_parent()
        # The gateway has checked the broker already.
        await _project(replace(settings, accept_unsynced=True, max_store=None))
    except Exception as error:
        # The gateway reads this output, and reports it as a trouble until a projector stays up.
        print(str(error) or repr(error), flush=True)
    os._exit(1)


def main() -> None:
    process_log.configure("projector")
    threading.Thread(target=_end_with_gateway, daemon=True).start()
    uvloop.run(_main())
