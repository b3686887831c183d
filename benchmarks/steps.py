"""The steps that the benchmarks run. The file is copied into each project as `bench.py`."""

import time
from pathlib import Path


def nothing(ctx):
    pass


def sleep(ctx):
    time.sleep(0.02)


def reply(ctx):
    ctx.respond(body={"started": time.time()})


def stamp(ctx):
    note_time(ctx.trigger.body.decode())


def note_time(path):
    now = time.time()
    Path(path).write_text(f"{now}\n")
