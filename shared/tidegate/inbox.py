"""Where the broker's answers arrive.

nats-py spends more on each answer than the broker does: a random token, a task for the timeout,
a parsed message and a queue. So answers are taken from its parser as they are.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import NamedTuple

import nats.errors
from nats.aio.client import Client

_NO_RESPONDERS = b"NATS/1.0 503"
# Only a status, such as the one that ends a batched read, follows the version with a space.
_STATUS = b"NATS/1.0 "


class Answer(NamedTuple):
    headers: bytes
    data: bytes


class Inbox:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._prefix = client.new_inbox()
        self._tokens = itertools.count()
        self._takers: dict[bytes, Callable[[Answer], None]] = {}

    async def open(self) -> None:
        own = (await self._client.subscribe(f"{self._prefix}.*"))._id
        others = self._client._process_msg

        async def route(sid: int, subject: bytes, reply: bytes, data: bytes, head: bytes) -> None:
            if sid != own:
                await others(sid, subject, reply, data, head)
            elif take := self._takers.get(subject):
                take(Answer(head or b"", data))

        vars(self._client)["_process_msg"] = route

    async def ask(
        self, subject: str, data: bytes, headers: dict[str, str] | None, timeout: float
    ) -> bytes:
        (answer,) = await self._exchange(subject, data, headers, timeout, many=False)
        if answer.headers.startswith(_NO_RESPONDERS):
            raise nats.errors.NoRespondersError
        return answer.data

    async def ask_many(self, subject: str, data: bytes, timeout: float) -> list[Answer]:
        """Every answer before the status that ends them."""
        return (await self._exchange(subject, data, None, timeout, many=True))[:-1]

    async def _exchange(
        self,
        subject: str,
        data: bytes,
        headers: dict[str, str] | None,
        timeout: float,
        *,
        many: bool,
    ) -> list[Answer]:
        loop, address = asyncio.get_running_loop(), f"{self._prefix}.{next(self._tokens)}"
        answers: list[Answer] = []
        complete: asyncio.Future[bool] = loop.create_future()

        def end(in_time: bool) -> None:
            if not complete.done():
                complete.set_result(in_time)

        def take(answer: Answer) -> None:
            if not complete.done():
                answers.append(answer)
                if not many or answer.headers.startswith(_STATUS):
                    end(True)

        self._takers[address.encode()] = take
        timer = loop.call_later(timeout, end, False)
        try:
            await self._client.publish(subject, data, address, headers or None)
            if not await complete:
                raise nats.errors.TimeoutError
        finally:
            timer.cancel()
            del self._takers[address.encode()]
        return answers
