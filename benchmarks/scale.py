"""What changes with ten times the stored triggers, and with ten times the flows."""

import shutil
import time

from benchmarks import contenders
from benchmarks.load import json_body, posting
from benchmarks.requests import fill, percentile
from benchmarks.throughput import PATH, end_to_end, worked_off
from tests.harness.waiting import until


def _restart(stack):
    stack.stop()
    began = time.monotonic()
    until(stack.up().ready)
    return time.monotonic() - began


def _rebuild(stack):
    """Seconds until status is whole again, and the slowest percent of deliveries meanwhile."""
    count, took = contenders.succeeded(stack), []
    stack.stop()
    shutil.rmtree(stack.data / "projection")
    stack.up()
    began = time.monotonic()
    until(lambda: (stack.data / "projection" / "status.sqlite").exists())
    while contenders.succeeded(stack) < count + len(took):
        sent = time.monotonic()
        stack.send("bench", content=json_body())
        took.append(1000 * (time.monotonic() - sent))
        time.sleep(0.2)
    return time.monotonic() - began, percentile(took, 99)


def _with_stored(contender, count, seconds):
    stack = contender.stack
    goal = contender.finished()
    goal += fill(stack, PATH, count - goal)
    until(lambda: contender.finished() >= goal, 600)
    time.sleep(0.5)
    stored, restart = contender.finished(), _restart(stack)
    rebuild, accept = _rebuild(stack)
    return {
        "end to end (triggers/s)": worked_off(contender, seconds, posting(json_body())),
        "restart to ready (s)": restart,
        "rebuild of the projection (s)": rebuild,
        "rebuild for each trigger (µs)": 1e6 * rebuild / stored,
        "accepting meanwhile, p99 (ms)": accept,
    }


def stored(seconds):
    with contenders.tidegate() as contender:
        few, many = (_with_stored(contender, count, seconds) for count in (100_000, 1_000_000))
        disk = {
            part: sum(f.stat().st_size for f in (contender.stack.data / part).rglob("*"))
            for part in ("broker", "projection")
        }
        count = contender.finished()
    rate = "end to end (triggers/s)"
    return (
        {f"100,000 stored: {name}": value for name, value in few.items()}
        | {f"1,000,000 stored: {name}": value for name, value in many.items()}
        | {"end to end, ratio": many[rate] / few[rate]}
        | {f"disk for each trigger, {part} (bytes)": size / count for part, size in disk.items()}
    )


def flows(seconds):
    """Load goes to every flow in turn, for long enough that each of 10,000 gets several runs."""
    few, many = (
        end_to_end(contenders.tidegate(flows=count), 6 * seconds, flows=count)
        for count in (1000, 10_000)
    )
    with contenders.tidegate(flows=10_000) as contender:
        restart = _restart(contender.stack)
    return {
        "end to end over 1,000 flows (triggers/s)": few,
        "end to end over 10,000 flows (triggers/s)": many,
        "ratio": many / few,
        "restart to ready with 10,000 flows (s)": restart,
    }
