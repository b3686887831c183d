"""Makes requests wait unread while the gateway is overloaded.

Reading them all, only to refuse most, would leave no time to store any.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from tidegate.store.errors import NotDone
from tidegate.store.group_commit import OVERLOADED

_PATIENCE = 2.0
_PAUSE = 0.005
_AT_ONCE = 64
# Entries in one round of the event loop are capped, as `has_room` notices a flood too late.
_FLOOD = 256


class WaitingRoom:
    def __init__(self, has_room: Callable[[], bool]) -> None:
        self._has_room = has_room
        self._entered = 0
        self._waiting: deque[tuple[float, asyncio.Future[bool]]] = deque()

    def enter(self) -> bool:
        """Returns whether the request may be read now. If not, the caller must await `wait`."""
        if not self._entered:
            asyncio.get_running_loop().call_soon(self._next_round)
        self._entered += 1
        return self._entered <= _FLOOD and not self._waiting and self._has_room()

    def _next_round(self) -> None:
        self._entered = 0

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(_PAUSE, self._admit)
        admitted: asyncio.Future[bool] = loop.create_future()
        self._waiting.append((time.monotonic() + _PATIENCE, admitted))
        if not await admitted:
            raise NotDone(OVERLOADED)

    def _admit(self) -> None:
        now, room = time.monotonic(), self._has_room()
        for _ in range(min(len(self._waiting), _AT_ONCE)):
            if not room and self._waiting[0][0] > now:
                break
            _, admitted = self._waiting.popleft()
            if not admitted.cancelled():
                admitted.set_result(room)
        if self._waiting:
            asyncio.get_running_loop().call_later(_PAUSE, self._admit)
