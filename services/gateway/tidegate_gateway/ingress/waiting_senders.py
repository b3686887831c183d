"""Holds a sender's request open until its flow responds, from whichever runner it runs on."""

import asyncio
import contextlib
from collections.abc import Iterator

from tidegate.basics.ids import short_id
from tidegate.bodies.flow_responses import Response
from tidegate.model import subjects
from tidegate.service.life_cycle import Service
from tidegate.store.signals import FlowResponded


class WaitingSenders:
    def __init__(self, service: Service) -> None:
        self.gateway = short_id()
        self._waiting: dict[str, asyncio.Future[Response | None]] = {}
        service.on_signal(f"{subjects.REPLIES}.{self.gateway}", FlowResponded, self._receive)
        service.spawn(self._release_at(service.stopping))

    @contextlib.contextmanager
    def expect(self, trigger_id: str) -> Iterator[asyncio.Future[Response | None]]:
        """Enter this before storing the trigger, as the response can overtake the broker's ack."""
        self._waiting[trigger_id] = asyncio.get_running_loop().create_future()
        try:
            yield self._waiting[trigger_id]
        finally:
            del self._waiting[trigger_id]

    def _receive(self, signal: FlowResponded) -> None:
        waiter = self._waiting.get(signal.trigger_id)
        if waiter and not waiter.done():
            waiter.set_result(signal.response)

    async def _release_at(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        for waiter in self._waiting.values():
            waiter.cancel()
