"""Ends requests whose body has stopped coming. One loop costs less than a timer for each."""

import asyncio
from typing import Any

from tidegate_gateway.asgi import Receive
from tidegate_gateway.problems import Refuse

STALL_SECONDS = 30


class Stalls:
    def __init__(self) -> None:
        self._round = 0
        self._waiting: dict[asyncio.Task[Any] | None, int] = {}

    async def guard(self, receive: Receive) -> dict[str, Any]:
        task, began = asyncio.current_task(), self._round
        self._waiting[task] = began
        try:
            return await receive()
        except asyncio.CancelledError:
            if task is None or self._round - began <= STALL_SECONDS:
                raise
            task.uncancel()
            raise Refuse(408, f"the body stalled for {STALL_SECONDS} s") from None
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
