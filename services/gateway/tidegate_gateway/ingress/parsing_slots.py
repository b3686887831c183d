"""Whose large body is parsed next. This bounds memory, and no address holds up another."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from tidegate.basics.units import MIB

_AT_ONCE = 2
# Bodies up to this size take milliseconds, so they do not queue behind larger ones.
_QUICK = MIB


class ParsingSlots:
    def __init__(self) -> None:
        self._places = {quick: asyncio.Semaphore(_AT_ONCE) for quick in (True, False)}
        self._lines = WeakValueDictionary[tuple[str, bool], asyncio.Lock]()

    @contextlib.asynccontextmanager
    async def take(self, address: str, size: int) -> AsyncIterator[None]:
        quick = size <= _QUICK
        line = self._lines.setdefault((address, quick), asyncio.Lock())
        async with line, self._places[quick]:
            yield
