"""Load at a set rate. wrk waits for each answer, so it would hide a stall by sending less."""

import asyncio
import re
import time
from collections import deque

import uvloop

_LENGTH = re.compile(rb"content-length: (\d+)")


class _Connection(asyncio.Protocol):
    def __init__(self, idle, answers):
        self._idle, self._answers, self._read = idle, answers, b""

    def connection_made(self, transport):
        self.transport = transport
        self._idle.append(self)

    def send(self, request, due):
        self._due = due
        self.transport.write(request)

    def data_received(self, data):
        self._read += data
        head, ended, body = self._read.partition(b"\r\n\r\n")
        if ended and len(body) >= int(_LENGTH.search(head)[1]):
            self._answers.append((int(head[9:12]), 1000 * (time.monotonic() - self._due)))
            self._read = b""
            self._idle.append(self)


async def _send(port, requests, rate, seconds, connections):
    loop, idle, answers = asyncio.get_running_loop(), deque(), []
    for _ in range(connections):
        await loop.create_connection(lambda: _Connection(idle, answers), "127.0.0.1", port)
    began, sent = time.monotonic(), 0
    while (now := time.monotonic()) < began + seconds:
        while idle and (due := began + sent / rate) <= now:
            idle.popleft().send(requests[sent % len(requests)], due)
            sent += 1
        await asyncio.sleep(0.001)
    async with asyncio.timeout(30):
        while len(answers) < sent:
            await asyncio.sleep(0.01)
    for connection in idle:
        connection.transport.close()
    return answers


def paced(port, requests, rate, seconds, connections=512):
    """Posts each pair of a path and a body in turn.

    Gives each request's status, and its milliseconds from when it was due.
    """
    encoded = [
        f"POST {path} HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        for path, body in requests
    ]
    return uvloop.run(_send(port, encoded, rate, seconds, connections))
