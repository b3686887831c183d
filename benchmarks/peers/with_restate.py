"""A Restate virtual object, which takes the calls for one key in order and one at a time."""

import asyncio

import restate
from restate.serde import BytesSerde

from benchmarks.steps import WAIT

bench = restate.VirtualObject("bench")


@bench.handler(input_serde=BytesSerde())
async def nothing(ctx: restate.ObjectContext, body: bytes) -> None:
    pass


@bench.handler(input_serde=BytesSerde())
async def wait(ctx: restate.ObjectContext, body: bytes) -> None:
    # `ctx.run` would add a journal entry, which the other contenders do not pay for.
    await asyncio.sleep(WAIT)


async def _step() -> None:
    await asyncio.sleep(WAIT)


@bench.handler(input_serde=BytesSerde())
async def three_steps(ctx: restate.ObjectContext, body: bytes) -> None:
    for name in ("first", "second", "third"):
        await ctx.run_typed(name, _step)


app = restate.app([bench])
