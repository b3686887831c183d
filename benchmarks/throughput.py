"""Triggers a second, and the wait for one, beside the peers."""

import statistics
import time

import httpx

from benchmarks import contenders
from benchmarks.load import json_body, posting, spread, wrk
from tests.harness.waiting import until

PATH = "/hooks/bench"
LARGE = 9 * 1024


def accepting(start, seconds, connections=64):
    with start as contender:
        wrk(contender.port, PATH, 2, posting(json_body()))
        return wrk(contender.port, PATH, seconds, posting(json_body()), connections).rate


def worked_off(contender, seconds, script):
    """Accepted triggers over the time until the last one's result can be read."""
    before, began = contender.finished(), time.monotonic()
    load = wrk(contender.port, PATH, seconds, script)
    until(lambda: contender.finished() - before >= load.requests, 600)
    rate = load.requests / (time.monotonic() - began)
    # For the requests that were under way when wrk stopped counting.
    time.sleep(0.5)
    return rate


def end_to_end(start, seconds, size=1024, flows=0):
    script = spread(json_body(size), PATH, flows) if flows else posting(json_body(size))
    with start as contender:
        worked_off(contender, 2, script)
        return worked_off(contender, seconds, script)


def idle_start(start):
    """The median of milliseconds from a POST to its step's first line."""
    with start as contender, contenders.scratch() as folder, httpx.Client(trust_env=False) as http:
        took = []
        for number in range(220):
            note, began = folder / str(number), time.time()
            http.post(f"http://127.0.0.1:{contender.port}/hooks/stamp", content=str(note))
            time.sleep(0.03)
            took.append(1000 * (float(until(lambda n=note: n.exists() and n.read_text())) - began))
        return statistics.median(took[20:])


def spine(seconds):
    ours, peer = (
        end_to_end(start(), seconds) for start in (contenders.tidegate, contenders.taskiq)
    )
    figures = {
        "end to end, Tidegate (triggers/s)": ours,
        "end to end, Litestar + taskiq (triggers/s)": peer,
        "end to end, ratio to taskiq": ours / peer,
    }
    for connections in (64, 256):
        ceiling = accepting(contenders.no_store(), seconds, connections)
        accepted = accepting(contenders.tidegate(active=False), seconds, connections)
        figures |= {
            f"accepting, {connections} connections, Tidegate (requests/s)": accepted,
            f"accepting, {connections} connections, no-store handler (requests/s)": ceiling,
            f"accepting, {connections} connections, ratio": accepted / ceiling,
        }
    return figures


def variations(seconds):
    """The same comparison under other conditions."""
    accepted, slowly, slower = (
        accepting(contenders.tidegate(active=False, slow=slow), seconds)
        for slow in (None, contenders.SLOW_FSYNC, contenders.SLOW_O_SYNC_TOO)
    )
    wait, peer_wait = idle_start(contenders.tidegate()), idle_start(contenders.taskiq())
    ours = end_to_end(contenders.tidegate(), seconds)
    peer = end_to_end(contenders.taskiq(), seconds)
    many = end_to_end(contenders.tidegate(flows=1000), seconds, flows=1000)
    celery = end_to_end(contenders.celery(), seconds)
    large = end_to_end(contenders.tidegate(), seconds, LARGE)
    peer_large = end_to_end(contenders.taskiq(), seconds, LARGE)
    return {
        "end to end, Litestar + Celery (triggers/s)": celery,
        "end to end, ratio to Celery": ours / celery,
        "over 1,000 flows, Tidegate (triggers/s)": many,
        "over 1,000 flows, ratio to taskiq": many / peer,
        "9 KB bodies, Tidegate (triggers/s)": large,
        "9 KB bodies, Litestar + taskiq (triggers/s)": peer_large,
        "9 KB bodies, ratio": large / peer_large,
        "accepting with 2 ms more for each fsync (requests/s)": slowly,
        "the same, ratio to accepting without": slowly / accepted,
        "and 4 ms in renames for the O_SYNC writes (requests/s)": slower,
        "that, ratio to accepting without": slower / accepted,
        "idle: POST to the step's start, Tidegate, p50 (ms)": wait,
        "idle: the same, Litestar + taskiq (ms)": peer_wait,
        "idle: ratio": wait / peer_wait,
    }
