"""Litestar and Celery on Redis, with late acknowledgements and stored results."""

import asyncio
import os

from celery import Celery
from litestar import Litestar, Request, post

url = os.environ["BENCH_REDIS"]
celery = Celery(broker=url, backend=url)
celery.conf.task_acks_late = True


@celery.task(name="nothing")
def nothing(body: str) -> None:
    pass


@post("/hooks/bench", status_code=200)
async def hook(request: Request) -> dict[str, str]:
    task = await asyncio.to_thread(nothing.delay, (await request.body()).decode())
    return {"id": task.id}


app = Litestar([hook])
