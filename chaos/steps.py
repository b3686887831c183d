"""The steps of every flow. The file is copied into the project, and writes down what they saw."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from tidegate import Permanent

_NOTES = os.open(Path(__file__).with_name("notes"), os.O_APPEND | os.O_CREAT | os.O_WRONLY)
_RELEASED = Path(__file__).with_name("released")


def _now():
    """The trial steps this process's clock, and the notes must not follow that."""
    return float(os.environ["CHAOS_STEADY_BEGAN"]) + time.monotonic()


def _note(kind, *fields):
    """`kind` names a class of `evidence.py`."""
    os.write(_NOTES, json.dumps([kind, *fields]).encode() + b"\n")


@contextlib.contextmanager
def _cycle(ctx):
    """Gives the seconds that the step is to take, and then fails it if its sender asked for that.

    The start is noted too, because a cycle that is killed cannot note its end.
    """
    tick = ctx.flow == "ticks"
    asked = {} if tick else ctx.trigger.json()
    instant = str(ctx.trigger.due_at) if tick else None
    start = (ctx.flow, ctx.trigger.id, asked.get("key"), instant, ctx.attempt, _now())
    _note("Cycle", *start)
    succeeded = False
    try:
        yield asked.get("seconds", 0)
        if asked.get("key") is None or asked["failures"]:
            ctx.log(f"The secret is {ctx.variables['secret']}")
        if asked.get("key") == "held" and not _RELEASED.exists():
            raise Permanent("this key is held until the trial ends")
        if ctx.attempt <= asked.get("failures", 0):
            raise RuntimeError(f"failing as asked, with {ctx.variables['secret']}")
        succeeded = True
    finally:
        _note("Cycle", *start, _now(), succeeded)


def block(ctx):
    with _cycle(ctx) as seconds:
        time.sleep(seconds)


async def wait(ctx):
    with _cycle(ctx) as seconds:
        await asyncio.sleep(seconds)


@contextlib.contextmanager
def _effect(ctx, step):
    """Gives a result with the secret in it, which the journal must not keep."""
    start = (ctx.trigger.id, step, _now())
    _note("Effect", *start)
    yield f"done with {ctx.variables['secret']}"
    _note("Effect", *start, _now())


def act(ctx, step):
    with _effect(ctx, step) as result:
        time.sleep(0.002)
        return result


async def act_twice(ctx):
    """The same name is used twice, so the journal has to number the calls."""

    async def call(step):
        with _effect(ctx, step) as result:
            await asyncio.sleep(0.002)
            return result

    for step in ("once", "once again"):
        await ctx.once("call", call, step)


def count(ctx):
    number = ctx.state["number"] = ctx.state.get("number", 0) + 1
    key = ctx.trigger.json()["key"]
    ctx.emit("counted", {"flow": ctx.flow, "key": key, "number": number, "cause": ctx.trigger.id})


async def hear(ctx):
    told = ctx.trigger.json()
    _note("Count", ctx.trigger.id, told["flow"], told["key"], told["number"], told["cause"])


async def read_result(ctx):
    paid = ctx.results["paid"]
    _note("Result", ctx.trigger.id, paid.json()["name"] if paid else "timed out", _now())
