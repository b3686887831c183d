"""The step that every flow runs. It is copied into the project, and writes down what it saw."""

import json
import os
import time
from pathlib import Path

_JOURNAL = os.open(Path(__file__).with_name("cycles"), os.O_APPEND | os.O_CREAT | os.O_WRONLY)


def note(ctx):
    began = time.time()
    key = ctx.trigger.json()["key"] if ctx.flow == "orders" else None
    instant = str(ctx.trigger.due_at) if ctx.flow == "ticks" else None
    if key is None:
        ctx.log(f"The secret is {ctx.variables['secret']}")
    cycle = [ctx.flow, ctx.trigger.id, key, instant, began, time.time()]
    os.write(_JOURNAL, json.dumps(cycle).encode() + b"\n")
