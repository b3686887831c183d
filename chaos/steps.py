"""The steps of every flow. The file is copied into the project, and writes down what they saw."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from tidegate import Permanent

_NOTES = os.open(Path(__file__).with_name("cycles"), os.O_APPEND | os.O_CREAT | os.O_WRONLY)
_RELEASED = Path(__file__).with_name("released")


def _note(*cycle):
    os.write(_NOTES, json.dumps(cycle).encode() + b"\n")


@contextlib.contextmanager
def _cycle(ctx):
    """Gives the seconds that the step is to take, and then fails it if its sender asked for that.

    The start is noted too, because a cycle that is killed cannot note its end.
    """
    tick = ctx.flow == "ticks"
    asked = {} if tick else ctx.trigger.json()
    instant = str(ctx.trigger.due_at) if tick else None
    start = (ctx.flow, ctx.trigger.id, asked.get("key"), instant, ctx.attempt, time.time())
    _note(*start)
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
        _note(*start, time.time(), succeeded)


def block(ctx):
    with _cycle(ctx) as seconds:
        time.sleep(seconds)


async def wait(ctx):
    with _cycle(ctx) as seconds:
        await asyncio.sleep(seconds)
