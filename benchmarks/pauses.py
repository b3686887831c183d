"""What 200,000 paused triggers cost, and how soon a delivery lets one of them go on."""

import random
import shutil
import statistics
import time

from benchmarks import contenders
from benchmarks.concurrency import IN_FLIGHT
from benchmarks.footprint import pss_mib
from benchmarks.load import json_body, numbered, wrk
from benchmarks.requests import percentile
from benchmarks.throughput import PATH
from benchmarks.usage import cpu_seconds, memory_mib, memory_samples
from tests.harness.stack import flow
from tests.harness.waiting import until

PAUSED = 200_000
_DELIVERIES, _DELIVERIES_A_SECOND = 500, 20
# Idle workers end after a minute, so neither reading of the memory has one.
_SETTLING_SECONDS, _RESTING_SECONDS = 30, 60
_KEY = 'key = "json:order"'
_STEPS = """[
  { name = "paid", wait_for = { webhook = "payments", key = "${trigger.json.order}", timeout = "3d" } },
  { python = "bench:stamp_payment" },
]"""  # noqa: E501
_PROJECT = (
    flow("bench", f"concurrency = {IN_FLIGHT}", steps=_STEPS, webhook=_KEY)
    + f'[webhooks.payments]\npath = "payments"\npublic = true\n{_KEY}\n'
)


def _fill(stack):
    """Pauses triggers that each wait for an order of their own, and gives some of those orders."""
    sent, orders = 0, []
    while sent < PAUSED:
        script = numbered(PATH, json_body(order=f"{sent}-NUMBER"))
        count = wrk(stack.port, PATH, 1 if PAUSED - sent < 20_000 else 3, script).requests
        # wrk does not send the first that it makes, and does not say which of the last it has sent.
        orders += (f"{sent}-{100_000 + number}" for number in range(1, count - 100))
        sent += count
    while stack.get("flows/bench")["waiting"]:
        time.sleep(1)
    until(lambda: stack.get("flows/bench")["paused"] >= sent)
    return random.Random(1).sample(orders, _DELIVERIES + 2)


def _pay(stack, order):
    """Gives the file in which the next step will note its start."""
    note = stack.folder / f"paid-{order}"
    stack.send("payments", content=json_body(order=order, path=str(note)))
    return note


def _started(note):
    return float(until(lambda: note.exists() and note.read_text(), 300))


def _milliseconds_to_go_on(stack, orders):
    """Deliveries are sent on time, whether or not the flows of earlier ones have gone on."""
    began, notes = time.time(), {}
    for number, order in enumerate(orders):
        due = began + number / _DELIVERIES_A_SECOND
        time.sleep(max(0, due - time.time()))
        notes[_pay(stack, order)] = due
    return [1000 * (_started(note) - due) for note, due in notes.items()]


def _restart(stack, order, cached):
    """Seconds from the start until a delivery has let its flow go on."""
    stack.stop()
    if not cached:
        shutil.rmtree(stack.data / "pauses")
    began = time.time()
    return _started(_pay(stack.up(), order)) - began


def _at_rest(stack):
    """The percent of a core in the last part of a quiet time, and the memory at its end."""
    time.sleep(_SETTLING_SECONDS)
    before = cpu_seconds(stack.tree()).total()
    time.sleep(_RESTING_SECONDS)
    used = cpu_seconds(stack.tree()).total() - before
    return 100 * used / _RESTING_SECONDS, memory_mib(stack.tree())


def paused(seconds):
    with contenders.project(_PROJECT) as stack:
        stack.up().send("bench", {"order": "first"})
        _started(_pay(stack, "first"))
        idle_cpu, idle = _at_rest(stack)
        began = time.monotonic()
        with memory_samples(stack.tree) as filling:
            first, second, *orders = _fill(stack)
        count = stack.get("flows/bench")["paused"]
        rate = count / (time.monotonic() - began)
        cpu, memory = _at_rest(stack)
        took = _milliseconds_to_go_on(stack, orders)
        restart = _restart(stack, first, cached=True)
        time.sleep(seconds)
        restarted = pss_mib(stack.tree())
        rebuild = _restart(stack, second, cached=False)
    return {
        "paused triggers": count,
        "pausing them (triggers/s)": rate,
        "memory at rest before (MiB PSS)": idle.total(),
        "more at rest with them (MiB PSS)": memory.total() - idle.total(),
        **{f"  of that, {name}": memory[name] - idle[name] for name in sorted(idle)},
        "the most more while they were pausing (MiB PSS)": max(filling) - idle.total(),
        "more after a restart (MiB PSS)": restarted - idle.total(),
        "CPU at rest before (% of a core)": idle_cpu,
        "CPU at rest with them (% of a core)": cpu,
        "a delivery to the next step's start, p50 (ms)": statistics.median(took),
        "the same, p99 (ms)": percentile(took, 99),
        "restart until a delivery has let its flow go on (s)": restart,
        "the same without the cache of pauses (s)": rebuild,
    }
