"""More deliveries than the broker can store, and senders that would hold up others."""

import asyncio
import os
import signal
import socket
from collections import Counter

import pytest

from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until
from tidegate.answers import Refused
from tidegate_gateway import admission
from tidegate_gateway.stalls import STALL_SECONDS, Stalls
from tidegate_gateway.turns import Turns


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


async def test_large_bodies_for_one_address_hold_up_no_other_and_no_smaller_ones():
    turns, release = Turns(), asyncio.Event()

    async def parse(address, size):
        async with turns.take(address, size):
            await release.wait()

    flood = asyncio.gather(*(parse("busy", 30_000_000) for _ in range(10)))
    await asyncio.sleep(0)
    async with asyncio.timeout(5), turns.take("other", 30_000_000), turns.take("busy", 100_000):
        release.set()
    await flood


async def test_a_body_that_trickles_is_refused_and_a_feed_may_wait_after_its_body():
    stalls, messages = Stalls(), asyncio.Queue()

    async def read(receive):
        while True:
            await receive()

    async def outlasts(*chunks, more):
        reading = asyncio.create_task(read(stalls.paced(messages.get)))
        for second in range(STALL_SECONDS + 3):
            for chunk in chunks[second : second + 1]:
                messages.put_nowait({"body": chunk, "more_body": more})
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            stalls.tick()
        return reading.cancel() or reading.exception().status

    assert await outlasts(*[b"x" * 2000] * 40, more=True) is True
    assert await outlasts(b"", more=False) is True
    assert await outlasts(*[b"x"] * 40, more=True) == 408


def test_connections_that_do_not_finish_a_request_are_closed_and_a_long_answer_is_not(project):
    stack = project(flow("orders", webhook='dedupe = "json:id"\nkey = "json:id"')).up()
    unreadable = {stack.send("orders", content=b'{"id": 1,') for _ in range(2)}
    assert len(unreadable) == 2
    assert "key_unreadable" in stack.output()

    def connect(sent):
        connection = socket.create_connection(("127.0.0.1", stack.port), timeout=50)
        connection.sendall(sent)
        return connection

    token = f"Authorization: Bearer {ADMIN_TOKEN}".encode()
    feed = connect(b"GET /api/events HTTP/1.1\r\nHost: x\r\n%s\r\n\r\n" % token)
    bodiless = b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n"
    stalled = [connect(bodiless % path) for path in (b"/sign-in", b"/hooks/orders")]
    starts = (b"", b"P", b"GET / HTTP/1.1\r\nHo", b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
    for connection in [connect(start) for start in starts]:
        with connection:
            while connection.recv(4096):
                pass
    for connection in stalled:
        with connection:
            assert connection.recv(4096).startswith(b"HTTP/1.1 408")
    with feed, feed.makefile("rb") as lines:
        trigger = stack.http.post("/hooks/orders").headers["Tidegate-Trigger-Id"]
        assert any(trigger.encode() in line for line in lines)
