"""HTTP clients with 1,000 requests in flight, against a server that answers after 100 ms.

The server and each client get a process of their own. A client runs on asyncio's own loop, as a
worker does, with no limit on its pool. No client can pass 10,000 requests a second.
"""

import asyncio
import json
import os
import subprocess
import sys
import time

import psutil

from benchmarks.slow_server import slow_server

IN_FLIGHT = 1000
WARM_UP = 2
_BODY = b'{"note": "%s"}' % (b"x" * 1012)
_HEADERS = {"Content-Type": "application/json"}


def _aiohttp(url):
    import aiohttp

    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def post():
        async with session.post(url, data=_BODY, headers=_HEADERS) as response:
            return await response.read()

    return post


def _httpx(url):
    import httpx

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    client = httpx.AsyncClient(limits=limits, timeout=None, trust_env=False)

    async def post():
        return (await client.post(url, content=_BODY, headers=_HEADERS)).content

    return post


def _step(url):
    from tests.harness.contexts import context
    from tidegate.project.definitions import Http
    from tidegate.steps.http import http_step
    from tidegate.steps.scope import Scope

    http = Http(url)

    async def post():
        cycle = context({}, _BODY, _HEADERS["Content-Type"])
        return (await http_step.run(http, 1, cycle, Scope(cycle, {}))).body

    return post


_CLIENTS = {"aiohttp": _aiohttp, "httpx": _httpx, "the HTTP step": _step}


async def _load(name, url, seconds):
    post, answered = _CLIENTS[name](url), 0

    async def keep_posting():
        nonlocal answered
        while True:
            assert await post() == b'{"id": 7}'
            answered += 1

    def reading():
        return answered, time.monotonic(), time.process_time()

    idle = psutil.Process().memory_info().rss
    async with asyncio.TaskGroup() as group:
        for _ in range(IN_FLIGHT):
            group.create_task(keep_posting())
        await asyncio.sleep(WARM_UP)
        first = reading()
        await asyncio.sleep(seconds)
        count, took, cpu = (now - then for now, then in zip(reading(), first, strict=True))
        busy = psutil.Process().memory_info().rss
        figures = {
            f"{name}, 1,000 in flight (requests/s)": count / took,
            f"{name}, CPU per request (ms)": 1000 * cpu / max(count, 1),
            f"{name}, memory (MiB RSS)": busy / 2**20,
            f"{name}, memory added by the load (MiB)": (busy - idle) / 2**20,
        }
        print(json.dumps(figures), flush=True)
        # Winding down a thousand requests is not measured, and can take long.
        os._exit(0)


def clients(seconds):
    figures = {}
    with slow_server() as url:
        for name in _CLIENTS:
            said = subprocess.check_output(
                [sys.executable, "-m", __name__, name, url, str(seconds)],
                env=os.environ | {"no_proxy": "*"},
                timeout=seconds + 120,
            )
            figures |= json.loads(said)
    return figures


if __name__ == "__main__":
    asyncio.run(_load(sys.argv[1], sys.argv[2], int(sys.argv[3])))
