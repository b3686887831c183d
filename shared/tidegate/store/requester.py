"""Sends requests to the broker and collects their answers, more cheaply than nats-py does.

nats-py spends more on each message than the broker does: checks, a random token, a task for the
timeout, parsed headers and a queue. So this uses only its connection and its parser. Measured
side by side, the public API takes 2.5 times the CPU for each message of a batch, read or written.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import nats.errors
from nats.aio.client import Client

Headers = dict[str, str]
_NO_RESPONDERS = b"NATS/1.0 503"
# Only a status, such as the one that ends a batched read, follows the version with a space.
_STATUS = b"NATS/1.0 "


class Message(NamedTuple):
    subject: str
    data: bytes
    headers: Headers | None = None


class Answer(NamedTuple):
    headers: bytes
    data: bytes


class Requester:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._prefix = client.new_inbox()
        self._tokens = itertools.count()
        self._answer_handlers: dict[bytes, Callable[[Answer], None]] = {}

    async def open(self) -> None:
        own = (await self._client.subscribe(f"{self._prefix}.*"))._id
        others = self._client._process_msg

        async def route(sid: int, subject: bytes, reply: bytes, data: bytes, head: bytes) -> None:
            if sid != own:
                await others(sid, subject, reply, data, head)
            elif take := self._answer_handlers.get(subject):
                take(Answer(head or b"", data))

        flush = self._client._flush_pending

        async def flush_if_open(force_flush: bool = False) -> None:
            # uvloop raises this for a socket that has closed, before nats-py has noticed. The
            # request then goes unanswered, like any other that the broken connection has lost.
            with contextlib.suppress(RuntimeError, OSError):
                await flush(force_flush)

        vars(self._client).update(_process_msg=route, _flush_pending=flush_if_open)

    async def ask(self, message: Message, timeout: float, *, empty: bool = False) -> bytes:
        """Waits past empty answers, which a plain subscriber to the subject may send by default."""
        last = (await self._send(message, timeout, lambda answer: empty or bool(answer.data)))[-1]
        if last.headers.startswith(_NO_RESPONDERS):
            raise nats.errors.NoRespondersError
        return last.data

    async def ask_many(self, message: Message, timeout: float) -> list[Answer]:
        """Returns every answer of a series, with the status message that ends it."""
        return await self._send(message, timeout, lambda _: False)

    async def ask_each(
        self, subject: str, queries: Sequence[bytes], timeout: float
    ) -> list[Answer]:
        """Sends the queries in one write. Answers come in any order, and late ones are left out."""
        address, answers = f"{self._prefix}.{next(self._tokens)}".encode(), list[Answer]()
        complete = asyncio.Event()

        def take(answer: Answer) -> None:
            answers.append(answer)
            if len(answers) == len(queries):
                complete.set()

        self._answer_handlers[address] = take
        frame = b"PUB %b %b %%d\r\n%%b\r\n" % (subject.encode(), address)
        try:
            await self._client._send_command(b"".join(frame % (len(q), q) for q in queries))
            await self._client._flush_pending()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(complete.wait(), timeout)
        finally:
            del self._answer_handlers[address]
        return answers

    async def send_ahead(self, messages: Iterable[Message]) -> None:
        """Buffers messages to leave with the next request. Subjects and headers go unchecked."""
        frames: list[bytes] = []
        for subject, data, headers in messages:
            lines = "\r\n".join(["NATS/1.0", *map(": ".join, (headers or {}).items()), "\r\n"])
            head = lines.encode()
            sizes = (subject.encode(), len(head), len(head) + len(data))
            frames += (b"HPUB %s %d %d\r\n" % sizes, head, data, b"\r\n")
        await self._client._send_command(b"".join(frames))

    async def _send(
        self, message: Message, timeout: float, is_last: Callable[[Answer], bool]
    ) -> list[Answer]:
        subject, data, headers = message
        loop, address = asyncio.get_running_loop(), f"{self._prefix}.{next(self._tokens)}"
        answers: list[Answer] = []
        complete: asyncio.Future[bool] = loop.create_future()

        def end(in_time: bool) -> None:
            if not complete.done():
                complete.set_result(in_time)

        def take(answer: Answer) -> None:
            if not complete.done():
                answers.append(answer)
                if is_last(answer) or answer.headers.startswith(_STATUS):
                    end(True)

        self._answer_handlers[address.encode()] = take
        timer = loop.call_later(timeout, end, False)
        try:
            await self._client.publish(subject, data, address, headers or None)
            if not await complete:
                raise nats.errors.TimeoutError
        finally:
            timer.cancel()
            del self._answer_handlers[address.encode()]
        return answers
