"""Steps for the tests of journals and pauses. It is copied beside `scripted.py`."""

import asyncio
import os
import time
from pathlib import Path

from scripted import note


def mark(ctx, what="mark", **args):
    note(ctx, what, attempt=ctx.attempt, args=args, variables=ctx.variables)
    return {"what": what}


def fail_while(ctx, name):
    if Path(name).exists():
        raise RuntimeError(f"{name} is down")


def hang_while(ctx, name):
    note(ctx, "hanging", pid=os.getpid())
    while Path(name).exists():
        time.sleep(0.01)


def set_total(ctx):
    note(ctx, "set_total")
    ctx.variables["total"] = 42
    ctx.on_commit(lambda: note(ctx, "commit"))


def charge(ctx):
    def pay(amount):
        note(ctx, "paid", amount=amount)
        return {"receipt": f"r{amount}"}

    note(ctx, "receipts", got=[ctx.once("pay", pay, amount) for amount in (1, 2)])


async def charge_async(ctx):
    async def pay():
        await asyncio.sleep(0)
        note(ctx, "paid", amount=3)
        return 3

    assert await ctx.once("pay", pay) == 3


def not_json(ctx):
    note(ctx, "not_json")
    return {1, 2}


def measure(ctx):
    paid = ctx.results["paid"]
    note(ctx, "sizes", own=len(ctx.trigger.body), paid=paid and len(paid.body))


def many_calls(ctx):
    for number in range(2500):
        ctx.once(f"{number:0100}", int)


def count(ctx):
    """Counts its key's cycles, and tells each count."""
    script = ctx.trigger.json() if ctx.trigger.body else {}
    ctx.state["n"] = ctx.state.get("n", 0) + 1
    ctx.emit("counted", {"key": script.get("key"), "n": ctx.state["n"]})
    if "hang" in script:
        hang_while(ctx, script["hang"])


def tell(ctx):
    """Emits what the body says."""
    script = ctx.trigger.json()
    ctx.state.update(script.get("state", {}))
    if script.get("set"):
        ctx.state["set"] = {1}
    for number in range(script.get("times", 1)):
        body = {"n": number, "padding": "x" * script.get("padding", 0)}
        ctx.emit(script.get("topic", "told"), body, script.get("ids") and script["ids"][number])


def members(ctx):
    note(ctx, "members", ids=[trigger.id for trigger in ctx.triggers])
    ctx.log(f"{len(ctx.triggers)} at once")
    return len(ctx.triggers)


def remember(ctx):
    """Puts the body's `mark` into each place where a cycle can leave it."""
    script = ctx.trigger.json()
    mark = script["mark"]
    ctx.log(f"logged {mark}")
    ctx.once("noted", lambda: f"journalled {mark}")
    # That gives the journal time to be stored.
    time.sleep(script.get("seconds", 0))
    if script.get("emit"):
        ctx.emit("seen", {"mark": mark, "customer": script["customer"]})
    if script.get("fail"):
        raise RuntimeError(f"{script['fail']} for {mark}")
    return f"result {mark}"


def remember_all(ctx):
    marks = ctx.once("marks", lambda: [trigger.json()["mark"] for trigger in ctx.triggers])
    if len(ctx.triggers) > 1:
        raise RuntimeError(f"refused {marks}")
    return marks
