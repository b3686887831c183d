"""The steps that the benchmarks run. The file is copied into each project as `bench.py`."""

import asyncio
import time
from pathlib import Path

WAIT = 0.1


def nothing(ctx):
    pass


def sleep(ctx):
    time.sleep(0.02)


def block(ctx):
    time.sleep(WAIT)


async def wait(ctx):
    await asyncio.sleep(WAIT)


async def wait_unless_held(ctx):
    if ctx.trigger.json()["key"] == "held":
        raise RuntimeError("this key always fails")
    await asyncio.sleep(WAIT)


def log_a_line(ctx):
    ctx.log("A line of output, as most steps leave one")


def count(ctx):
    ctx.state["n"] = ctx.state.get("n", 0) + 1


def count_and_emit(ctx):
    count(ctx)
    ctx.emit("counted", {"key": ctx.trigger.json()["key"], "n": ctx.state["n"]})


def emit_many(ctx):
    for number in range(ctx.trigger.json()["count"]):
        ctx.emit("counted", {"key": number, "note": "x" * 1000})


def emit_time(ctx):
    ctx.emit("counted", {"at": time.time()})


def reply(ctx):
    ctx.respond(body={"started": time.time()})


def stamp(ctx):
    note_time(ctx.trigger.body.decode())


async def stamp_payment(ctx):
    note_time(ctx.results["paid"].json()["path"])


def note_time(path):
    now = time.time()
    Path(path).write_text(f"{now}\n")
