"""Keeps the answer to a slow question, so that pages which ask it often need not wait."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_RENEWED_AFTER, _USELESS_AFTER = 2.0, 10.0


class Recent(Generic[T]):
    def __init__(self) -> None:
        self._known: tuple[float, T] | None = None
        self._asking: asyncio.Task[T] | None = None

    async def get(self, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Renews an aging answer in the background, and waits only if it has none to give."""
        age = time.monotonic() - self._known[0] if self._known else _USELESS_AFTER
        if self._known and age < _RENEWED_AFTER:
            return self._known[1]
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._renew(ask))
        if self._known and age < _USELESS_AFTER:
            return self._known[1]
        return await asyncio.shield(self._asking)

    async def _renew(self, ask: Callable[[], Coroutine[Any, Any, T]]) -> T:
        answer = await ask()
        self._known = (time.monotonic(), answer)
        return answer
