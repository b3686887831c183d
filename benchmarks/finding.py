"""Lists, pages, labels, text search and erasure, with a million triggers stored."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from benchmarks import contenders
from benchmarks.load import json_body, numbered, wrk
from benchmarks.paced import paced
from benchmarks.requests import percentile
from benchmarks.throughput import PATH
from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until

STORED, WAITING = 1_000_000, 100_000
_ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
_LABELS = 'labels = { order = "json:order", shop = "json:shop" }'
_LOGS = '[{ python = "bench:log_a_line" }]'
_LISTS = [
    "flows",
    "webhooks",
    "runs",
    "runs?flow=rare",
    "runs?status=ERROR",
    "triggers",
    "triggers?flow=bench",
    "triggers?flow=rare",
    "triggers?webhook=rare",
    "triggers?status=SUCCESS",
    "triggers?status=QUEUED",
    "triggers?status=ERROR",
    "triggers?flow=rare&status=SUCCESS",
    "triggers?label=order:s0-100500",
    "triggers?label=shop:s0",
    "triggers?parked=true",
    "failures",
    "acts",
]


def _p95(stack, path):
    took = []
    for _ in range(20):
        began = time.monotonic()
        stack.http.get(path, headers=_ADMIN, follow_redirects=True).raise_for_status()
        took.append(1000 * (time.monotonic() - began))
    return percentile(took, 95)


def _orders(shop):
    return numbered(PATH, json_body(order=f"{shop}-NUMBER", shop=shop))


def label_cost(seconds):
    def accepting(webhook):
        toml = flow("bench", steps=contenders.NOTHING, webhook=webhook)
        with contenders.up(toml, active=False) as contender:
            wrk(contender.port, PATH, 2, _orders("warm"))
            return wrk(contender.port, PATH, seconds, _orders("main")).rate

    plain, labelled = accepting(""), accepting(_LABELS)
    return {
        "accepting without labels (requests/s)": plain,
        "with two labels (requests/s)": labelled,
        "ratio": labelled / plain,
    }


def _scan_rate(stack, pages):
    """Sequences stand for triggers here, since the stream holds nothing else."""
    first = cursor = stack.get("triggers", limit=1)["next"]
    began = time.monotonic()
    for _ in range(pages):
        cursor = stack.get("triggers", q="in no body", cursor=cursor)["next"] or 0
    return (int(first) - int(cursor)) / (time.monotonic() - began)


def _pages(stack, early):
    newest = stack.get(f"triggers/{stack.send('bench')}")
    run = stack.get("runs", limit=1)["items"][0]
    lists = [*_LISTS, f"triggers?until={early}"]
    paths = [f"{root}{path}" for root in ("/api/", "/") for path in lists]
    paths += ["/", "/flows/bench", "/flows/rare", "/webhooks/bench", "/webhooks/rare"]
    paths += [f"/runs/{run['id']}", f"/triggers/{newest['id']}", "/search?q=s0-100500"]
    return {re.sub(r"\w{32}|\d{4}-.*", "…", p) + ", p95 (ms)": _p95(stack, p) for p in paths}


def history(_seconds):
    """The rare flow's only trigger is the oldest, which is the worst case for a filter."""
    toml = flow("bench", steps=_LOGS, webhook=_LABELS) + flow("rare", steps=contenders.NOTHING)
    with contenders.project(toml) as stack:
        stack.up().settled(stack.send("rare"))
        early, stored = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), 0
        for number in range(1000):
            stack.send("bench", content=json_body(order=number, shop="erased"))
        for goal in (STORED - WAITING, STORED):
            while stored < goal:
                stored += wrk(stack.port, PATH, 4, _orders(f"s{stored}")).requests
            if goal < STORED:
                until(lambda: not stack.get("flows/bench")["waiting"], 600)
                stack.post("flows/bench/deactivate")
        figures = _pages(stack, early) | {"a text search (bodies/s)": _scan_rate(stack, 5)}
        with ThreadPoolExecutor(1) as pool:
            scanning = pool.submit(_scan_rate, stack, 5)
            answers = paced(stack.port, [(PATH, json_body())], 200, 10, connections=16)
        figures["the same, while 200 deliveries a second come (bodies/s)"] = scanning.result()
        figures["accepting those, p99 (ms)"] = percentile([took for _, took in answers], 99)
        began = time.monotonic()
        assert "Erased: 1000." in stack.cli("erase", "--label", "shop:erased", "--yes")
        return figures | {"erasing 1,000 triggers (s)": time.monotonic() - began}
