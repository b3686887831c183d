"""The event feed with many readers."""

import asyncio
import statistics
import time

from benchmarks import contenders
from benchmarks.load import json_body
from benchmarks.requests import percentile
from tests.harness.stack import ADMIN_TOKEN, flow

READERS = 100
_PROJECT = flow("bench", steps=contenders.NOTHING)


async def _read(port, connected, arrivals, count):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        b"GET /api/events?type=TriggerReceived HTTP/1.1\r\nHost: bench\r\n"
        + f"Authorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode()
    )
    await reader.readuntil(b"id: ")
    await connected.wait()
    for number in range(count):
        await reader.readuntil(b"event: TriggerReceived")
        arrivals.append((number, time.monotonic()))
    writer.close()


async def _latencies(stack, count):
    connected, arrivals, sent = asyncio.Barrier(READERS + 1), [], []
    async with asyncio.timeout(120), asyncio.TaskGroup() as readers:
        for _ in range(READERS):
            readers.create_task(_read(stack.port, connected, arrivals, count))
        await connected.wait()
        for _ in range(count):
            sent.append(time.monotonic())
            await asyncio.to_thread(stack.send, "bench", content=json_body())
            await asyncio.sleep(0.05)
    return [1000 * (arrived - sent[number]) for number, arrived in arrivals]


def feed(seconds):
    with contenders.project(_PROJECT) as stack:
        stack.up().settled(stack.send("bench"))
        took = asyncio.run(_latencies(stack, 15 * seconds))
    return {
        "from POST to each of 100 SSE readers, p50 (ms)": statistics.median(took),
        "the same, p99 (ms)": percentile(took, 99),
    }
