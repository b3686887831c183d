"""Ends requests whose body has stopped coming. One loop costs less than a timer for each."""

import asyncio
from typing import Any

from tidegate_gateway.http.asgi import Receive
from tidegate_gateway.http.problems import HttpError

STALL_SECONDS = 30
# A body must gain this much in STALL_SECONDS, or a byte now and then would keep it open.
_LEAST_BYTES = 1024


class Stalls:
    def __init__(self) -> None:
        self._round = 0
        self._waiting: dict[asyncio.Task[Any] | None, int] = {}

    def paced(self, receive: Receive) -> Receive:
        """Wraps `receive` to raise HttpError if the body stalls. Later calls may wait for ever."""
        since, gained, more = None, 0, True

        async def receive_in_time() -> dict[str, Any]:
            nonlocal since, gained, more
            if not more:
                return await receive()
            if since is None or gained >= _LEAST_BYTES:
                since, gained = self._round, 0
            # If `guard` raises, this stays False, so a stalled body is refused only once.
            more = False
            message = await self.guard(receive, since)
            gained, more = gained + len(message.get("body", b"")), message.get("more_body", False)
            return message

        return receive_in_time

    async def guard(self, receive: Receive, since: int | None = None) -> dict[str, Any]:
        task, began = asyncio.current_task(), self._round if since is None else since
        self._waiting[task] = began
        try:
            return await receive()
        except asyncio.CancelledError:
            if task is None or self._round - began <= STALL_SECONDS:
                raise
            task.uncancel()
            raise HttpError(408, f"the body stalled for {STALL_SECONDS} s") from None
        finally:
            del self._waiting[task]

    def tick(self) -> None:
        self._round += 1
        for task, began in self._waiting.items():
            if task and self._round - began > STALL_SECONDS:
                task.cancel()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.tick()
