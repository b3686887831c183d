"""More deliveries than the broker can store."""

import asyncio
import os
import signal
from collections import Counter

import pytest

from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate.answers import Refused
from tidegate_gateway import admission


async def test_requests_wait_for_room_in_order_and_are_refused_if_none_comes(monkeypatch):
    room, entered = [False], []
    door = admission.Admission(lambda: room[0])

    async def request(number):
        if not door.enter():
            await door.wait()
        entered.append(number)

    early = asyncio.gather(*map(request, range(100)))
    await asyncio.sleep(0.02)
    assert entered == []
    room[0] = True
    await asyncio.gather(request(100), early)
    assert entered == list(range(101))
    assert Counter(door.enter() for _ in range(1000))[True] <= 256

    room[0] = False
    monkeypatch.setattr(admission, "_PATIENCE", 0.01)
    with pytest.raises(Refused, match="more triggers arrive"):
        await request(101)


async def test_a_flood_at_a_frozen_broker_gets_503_and_the_gateway_recovers(project):
    stack = project(flow("orders")).up()
    stack.post("flows/orders/deactivate")
    request = b"POST /hooks/orders HTTP/1.0\r\nContent-Length: 60000\r\n\r\n" + b"x" * 60_000

    async def deliver():
        reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
        writer.write(request)
        reply = await reader.read()
        writer.close()
        return reply

    broker = stack.pid("nats-server")
    os.kill(broker, signal.SIGSTOP)
    try:
        replies = await asyncio.gather(*(deliver() for _ in range(600)))
    finally:
        os.kill(broker, signal.SIGCONT)
    assert {(reply[9:12], b"retry-after" in reply) for reply in replies} == {(b"503", True)}
    until(lambda: stack.http.post("/hooks/orders", content="after").is_success)
