"""Holds callers until their flow replies, from whichever runner it runs on."""

import asyncio
import contextlib
from collections.abc import Iterator

import msgspec
from nats.aio.msg import Msg

from tidegate import subjects
from tidegate.ids import short_id
from tidegate.responses import Response
from tidegate.service import Service

_response: msgspec.msgpack.Decoder[Response | None] = msgspec.msgpack.Decoder(Response | None)


class FlowReplies:
    def __init__(self, service: Service) -> None:
        self.gateway = short_id()
        self._waiting: dict[str, asyncio.Future[Response | None]] = {}
        service.subscribe(f"{subjects.REPLIES}.{self.gateway}.*", self._receive)
        service.spawn(self._release_at(service.stopping))

    @contextlib.contextmanager
    def expect(self, trigger_id: str) -> Iterator[asyncio.Future[Response | None]]:
        """Entered before the trigger is stored: the reply can overtake the acknowledgement."""
        self._waiting[trigger_id] = asyncio.get_running_loop().create_future()
        try:
            yield self._waiting[trigger_id]
        finally:
            del self._waiting[trigger_id]

    def _receive(self, signal: Msg) -> None:
        reply = self._waiting.get(signal.subject.rpartition(".")[2])
        if reply and not reply.done():
            reply.set_result(_response.decode(signal.data))

    async def _release_at(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        for reply in self._waiting.values():
            reply.cancel()
