"""Litestar and taskiq on Redis streams, with stored results."""

import asyncio
import os

import aiohttp
from litestar import Litestar, Request, post
from taskiq import TaskiqEvents, TaskiqState
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.steps import WAIT, note_time

url = os.environ["BENCH_REDIS"]
broker = RedisStreamBroker(url).with_result_backend(RedisAsyncResultBackend(url))


@broker.task(task_name="nothing")
async def nothing(body: str) -> None:
    pass


@broker.task(task_name="wait")
async def wait(body: str) -> None:
    await asyncio.sleep(WAIT)


@broker.on_event(TaskiqEvents.WORKER_STARTUP)
async def open_session(state: TaskiqState) -> None:
    state.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


@broker.task(task_name="call")
async def call(body: str) -> None:
    options = {"headers": {"Content-Type": "application/json"}, "raise_for_status": True}
    async with broker.state.session.post(os.environ["BENCH_URL"], data=body, **options) as reply:
        await reply.read()


chosen = broker.find_task(os.environ["BENCH_TASK"])


@broker.task(task_name="stamp")
async def stamp(path: str) -> None:
    note_time(path)


@post("/hooks/stamp", status_code=200)
async def stamp_hook(request: Request) -> dict[str, str]:
    return {"id": (await stamp.kiq((await request.body()).decode())).task_id}


@post("/hooks/bench", status_code=200)
async def hook(request: Request) -> dict[str, str]:
    task = await chosen.kiq((await request.body()).decode())
    return {"id": task.task_id}


app = Litestar([hook, stamp_hook], on_startup=[broker.startup], on_shutdown=[broker.shutdown])
