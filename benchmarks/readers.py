"""Lists and console pages over a long history, and the event feed with many readers."""

import asyncio
import re
import statistics
import time
from datetime import UTC, datetime

from benchmarks import contenders
from benchmarks.load import json_body
from benchmarks.requests import fill, percentile
from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until

STORED = 1_000_000
WAITING = 100_000
READERS = 100
_ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
_PROJECT = flow("bench", steps=contenders.NOTHING) + flow("rare", steps=contenders.NOTHING)
_LISTS = [
    "flows",
    "webhooks",
    "runs",
    "runs?flow=rare",
    "runs?status=ERROR",
    "triggers",
    "triggers?flow=bench",
    "triggers?flow=rare",
    "triggers?webhook=rare",
    "triggers?status=SUCCESS",
    "triggers?status=QUEUED",
    "triggers?status=ERROR",
    "triggers?flow=rare&status=SUCCESS",
]


def _p95(stack, path):
    took = []
    for _ in range(20):
        began = time.monotonic()
        stack.http.get(path, headers=_ADMIN).raise_for_status()
        took.append(1000 * (time.monotonic() - began))
    return percentile(took, 95)


def history(_seconds):
    """The rare flow's only trigger is the oldest, which is the worst case for a filter."""
    with contenders.project(_PROJECT) as stack:
        stack.up().settled(stack.send("rare"))
        early = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        done = fill(stack, "/hooks/bench", STORED - WAITING)
        until(lambda: stack.get("flows/bench")["counts"]["SUCCESS"] >= done, 600)
        stack.post("flows/bench/deactivate")
        fill(stack, "/hooks/bench", WAITING)
        newest = stack.get(f"triggers/{stack.send('bench')}")
        run = stack.get("runs", limit=1)["items"][0]
        lists = [f"/api/{path}" for path in (*_LISTS, f"triggers?until={early}")]
        pages = [f"/{path}" for path in _LISTS if "webhook=" not in path]
        pages += ["/", "/flows/bench", "/flows/rare", "/webhooks/bench", "/webhooks/rare"]
        pages += [f"/runs/{run['id']}", f"/triggers/{newest['id']}"]
        return {
            re.sub(r"\w{32}|\d{4}-.*", "…", path) + ", p95 (ms)": _p95(stack, path)
            for path in lists + pages
        }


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
