"""More deliveries than the broker can store, and senders that would hold up others."""

import asyncio
import os
import signal
import socket

from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until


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
