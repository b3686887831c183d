"""Sends signals, which are messages between processes that are not stored and can be lost."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

import msgspec
import nats.errors
from msgspec import Struct

from tidegate.bodies.flow_responses import Response
from tidegate.model import subjects
from tidegate.model.subjects import Lane
from tidegate.store.errors import NotDone, as_unavailable
from tidegate.store.log import Log

T = TypeVar("T")


class Wake(Struct):
    """Tells a runner that these queues have new triggers."""

    queues: list[str]


class LaneFailed(Struct):
    """Tells the queue service that a lane has stopped, or holds more keys."""

    lane: Lane


class FlowResponded(Struct):
    trigger_id: str
    # This is None if the flow ended without setting a response.
    response: Response | None


class ReportWanted(Struct):
    """Asks every process for a report of its metrics."""


async def send(log: Log, subject: str, content: object) -> None:
    """Sends bytes as they are and anything else as MessagePack."""
    data = content if isinstance(content, bytes) else msgspec.msgpack.encode(content)
    # A failure does no harm: whoever waits for a signal also polls, or has a timeout.
    with contextlib.suppress(NotDone, nats.errors.Error):
        await log.client.publish(subject, data)


async def wake(log: Log, *queues: str) -> None:
    if queues:
        await send(log, subjects.WAKE, Wake(list(queues)))


async def ask_all(
    log: Log, subject: str, question: Struct, kind: type[T], patience: Callable[[list[T]], float]
) -> list[T] | None:
    """Collects answers until none has come for `patience(answers)` seconds.

    Gives None if no process is subscribed, which the broker says with an empty answer.
    """
    client, answers = log.client, list[T]()
    with as_unavailable(), contextlib.suppress(TimeoutError):
        inbox = await client.subscribe(client.new_inbox())
        try:
            await client.publish(subject, msgspec.msgpack.encode(question), inbox.subject)
            while data := (await asyncio.wait_for(inbox.next_msg(None), patience(answers))).data:
                answers.append(msgspec.msgpack.decode(data, type=kind))
            return None
        finally:
            await inbox.unsubscribe()
    return answers
