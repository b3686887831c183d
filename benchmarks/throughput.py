"""Triggers a second, beside the peers."""

import time

from benchmarks import contenders
from benchmarks.load import json_body, posting, wrk
from tests.harness.waiting import until

PATH = "/hooks/bench"


def accepting(start, seconds):
    with start as contender:
        wrk(contender.port, PATH, 2, posting(json_body()))
        return wrk(contender.port, PATH, seconds, posting(json_body())).rate


def end_to_end(start, seconds, size=1024):
    """Accepted triggers over the time until the last one's result can be read."""
    with start as contender:
        warm_up = wrk(contender.port, PATH, 2, posting(json_body(size)))
        until(lambda: contender.finished() >= warm_up.requests, 120)
        time.sleep(0.5)
        before, began = contender.finished(), time.monotonic()
        load = wrk(contender.port, PATH, seconds, posting(json_body(size)))
        until(lambda: contender.finished() - before >= load.requests, 300)
        return load.requests / (time.monotonic() - began)


def spine(seconds):
    ours = end_to_end(contenders.tidegate(), seconds)
    peer = end_to_end(contenders.taskiq(), seconds)
    accepted = accepting(contenders.tidegate(active=False), seconds)
    ceiling = accepting(contenders.no_store(), seconds)
    return {
        "end to end, Tidegate (triggers/s)": ours,
        "end to end, Litestar + taskiq (triggers/s)": peer,
        "end to end, ratio": ours / peer,
        "accepting, Tidegate (requests/s)": accepted,
        "accepting, no-store handler (requests/s)": ceiling,
        "accepting, ratio": accepted / ceiling,
    }
