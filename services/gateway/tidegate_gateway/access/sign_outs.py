"""Tracks the console sessions that were signed out. The broker keeps each for two days."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from tidegate.model import subjects
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate.store.shared_read import SharedRead
from tidegate.store.troubles import persist

_POLL_SECONDS = 1.0


def _subject(session: str) -> str:
    return subjects.shared_value("sign-outs", session)


class SignOuts:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._subjects: set[str] | None = None
        self._waits: dict[asyncio.Timeout, str] = {}
        self._catch_up = SharedRead(self._read)

    async def add(self, session: str) -> None:
        await self._log.store(_subject(session), b"")
        with contextlib.suppress(Unavailable):
            await self._catch_up()

    async def has(self, session: str) -> bool:
        """Uses the list read last if the broker is away, so that the console stays usable."""
        with contextlib.suppress(Unavailable):
            await self._catch_up()
        if self._subjects is None:
            raise Unavailable("the broker does not answer, so sessions cannot be checked yet")
        return _subject(session) in self._subjects

    async def follow(self) -> None:
        """Keeps the list of sign-outs fresh, even on a gateway that no browser is using."""
        while True:
            await persist("learn who has signed out", self._catch_up)
            await asyncio.sleep(_POLL_SECONDS)

    @contextlib.asynccontextmanager
    async def cut_short(self, session: str) -> AsyncIterator[None]:
        """Raises TimeoutError out of its block when that session signs out."""
        async with asyncio.timeout(None) as wait:
            self._waits[wait] = session
            try:
                yield
            finally:
                del self._waits[wait]

    async def _read(self) -> None:
        self._subjects = set(await self._log.counts(streams.SHARED_VALUES, _subject("*")))
        for wait, session in self._waits.items():
            if _subject(session) in self._subjects and not wait.expired():
                wait.reschedule(0)
