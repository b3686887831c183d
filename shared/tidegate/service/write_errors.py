"""Finds out why the broker leaves writes unanswered.

After one failed write or sync, nats-server drops every message for that stream without a word until
it restarts. It names the error only in its answer to a purge, so this asks it to purge nothing.
"""

import asyncio

from tidegate.store import streams
from tidegate.store.errors import Unavailable, WriteFailed
from tidegate.store.log import Log
from tidegate.store.troubles import Holdup, Trouble

CANNOT_WRITE = "the broker cannot write to its disk"
_ADVICE = (
    "free space or mend the disk. `tidegate up` then restarts its broker by itself; restart an "
    "outside broker"
)
_PAUSE = 1.0


async def cause(log: Log) -> str | None:
    try:
        for stream in streams.ALL:
            await log.purge(stream, 1, "_TIDEGATE.nothing", timeout=_PAUSE)
    except Unavailable as error:
        return str(error) if isinstance(error, WriteFailed) else None
    return None


async def watch(log: Log, told: Log) -> None:
    """After an unanswered call, asks `log` for the cause and puts it into `told`'s errors."""
    with Holdup() as holdup:
        while True:
            await log.unanswered.wait()
            log.unanswered.clear()
            while found := await cause(log):
                told.write_error = f"{CANNOT_WRITE}: {found}"
                holdup.set(Trouble(CANNOT_WRITE, found, _ADVICE, holds_triggers=True))
                await asyncio.sleep(_PAUSE)
            told.write_error = None
            holdup.set(None)
            await asyncio.sleep(_PAUSE)
