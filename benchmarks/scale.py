"""What changes with ten times the stored triggers, and with ten times the flows."""

import shutil
import statistics
import time

from benchmarks import contenders
from benchmarks.load import json_body, posting, spread
from benchmarks.requests import fill
from benchmarks.throughput import PATH, end_to_end, worked_off
from tests.harness.waiting import until


def _restart(stack):
    """Seconds until it is ready, and until a new trigger has succeeded."""
    stack.stop()
    began = time.monotonic()
    until(stack.up().ready)
    ready = time.monotonic() - began
    assert stack.settled(stack.send("bench"))["status"] == "SUCCESS"
    return ready, time.monotonic() - began


def _rebuild(stack):
    """Seconds from the start until status is whole again, and the slowest delivery meanwhile."""
    count, took = contenders.succeeded(stack.data), []
    stack.stop()
    shutil.rmtree(stack.data / "projection")
    began = time.monotonic()
    stack.up()
    until((stack.data / "projection" / "status.sqlite").exists)
    while contenders.succeeded(stack.data) < count + len(took):
        sent = time.monotonic()
        stack.send("bench", content=json_body())
        took.append(1000 * (time.monotonic() - sent))
        time.sleep(0.2)
    return time.monotonic() - began, max(took)


def _compared(less, few, more, many):
    rate = "end to end (triggers/s)"
    return (
        {f"{less}: {name}": value for name, value in few.items()}
        | {f"{more}: {name}": value for name, value in many.items()}
        | {"end to end, ratio": many[rate] / few[rate]}
    )


def _with_stored(contender, count, seconds):
    stack = contender.stack
    goal = contender.finished()
    goal += fill(stack, PATH, count - goal)
    until(lambda: contender.finished() >= goal, 600)
    time.sleep(0.5)
    rates = [worked_off(contender, seconds, posting(json_body())) for _ in range(3)]
    stored, (restart, first) = contender.finished(), _restart(stack)
    rebuild, accept = _rebuild(stack)
    return {
        "end to end (triggers/s)": statistics.median(rates),
        "restart to ready (s)": restart,
        "restart to the first SUCCESS (s)": first,
        "restart with a rebuild of the projection (s)": rebuild,
        "the rebuild alone, for each trigger (µs)": 1e6 * (rebuild - restart) / stored,
        "the slowest delivery meanwhile (ms)": accept,
    }


def stored(seconds):
    with contenders.tidegate() as contender:
        few, many = (_with_stored(contender, count, seconds) for count in (100_000, 1_000_000))
        disk = {
            part: sum(f.stat().st_size for f in (contender.stack.data / part).rglob("*"))
            for part in ("broker", "projection")
        }
        count = contender.finished()
    return _compared("100,000 stored", few, "1,000,000 stored", many) | {
        f"disk for each trigger, {part} (bytes)": size / count for part, size in disk.items()
    }


def _over_flows(count, seconds):
    script = spread(json_body(), PATH, count)
    with contenders.tidegate(flows=count) as contender:
        worked_off(contender, 2, script)
        rate = worked_off(contender, seconds, script)
        runs = contender.stack.get("runs", flow="bench0", limit=100)["items"]
        restart, first = _restart(contender.stack)
    return {
        "end to end (triggers/s)": rate,
        "cycles in a run of one flow, mean": statistics.mean(run["cycles"] for run in runs),
        "restart to ready (s)": restart,
        "restart to the first SUCCESS (s)": first,
    }


def flows(seconds):
    """Load goes to every flow in turn, for long enough that each of 10,000 gets several runs."""
    few, many = (_over_flows(count, 6 * seconds) for count in (1000, 10_000))
    return _compared("1,000 flows", few, "10,000 flows", many)


def cluster(seconds):
    return {"end to end on three nodes (triggers/s)": end_to_end(contenders.cluster(), seconds)}
