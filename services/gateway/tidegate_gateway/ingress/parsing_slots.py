"""Limits how many large bodies are parsed at once, so that no address can take every slot."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from tidegate.basics.units import MIB

# Parsing holds a body in memory, so this bounds the memory that it takes.
_AT_ONCE = 2
# Bodies up to this size take milliseconds, so they do not queue behind larger ones.
_QUICK = MIB


class ParsingSlots:
    def __init__(self) -> None:
        self._slots = {quick: asyncio.Semaphore(_AT_ONCE) for quick in (True, False)}
        self._address_locks = WeakValueDictionary[tuple[str, bool], asyncio.Lock]()

    @contextlib.asynccontextmanager
    async def take(self, address: str, size: int) -> AsyncIterator[None]:
        quick = size <= _QUICK
        lock = self._address_locks.setdefault((address, quick), asyncio.Lock())
        async with lock, self._slots[quick]:
            yield
