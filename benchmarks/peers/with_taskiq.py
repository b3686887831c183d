"""Litestar and taskiq on Redis streams, with stored results."""

import os

from litestar import Litestar, Request, post
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.steps import note_time

url = os.environ["BENCH_REDIS"]
broker = RedisStreamBroker(url).with_result_backend(RedisAsyncResultBackend(url))


@broker.task(task_name="nothing")
async def nothing(body: str) -> None:
    pass


@broker.task(task_name="stamp")
async def stamp(path: str) -> None:
    note_time(path)


@post("/hooks/stamp", status_code=200)
async def stamp_hook(request: Request) -> dict[str, str]:
    return {"id": (await stamp.kiq((await request.body()).decode())).task_id}


@post("/hooks/bench", status_code=200)
async def hook(request: Request) -> dict[str, str]:
    task = await nothing.kiq((await request.body()).decode())
    return {"id": task.task_id}


app = Litestar([hook, stamp_hook], on_startup=[broker.startup], on_shutdown=[broker.shutdown])
