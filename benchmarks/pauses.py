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
_DELIVERIES = 300
# An idle broker collects its garbage every two minutes, and needs several rounds to free buffers.
_SETTLING_SECONDS, _RESTING_SECONDS = 480, 60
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
    return random.Random(1).sample(orders, 2 * _DELIVERIES + 2)


def _pay(stack, order):
    """Gives the file in which the next step will note its start."""
    note = stack.folder / f"paid-{order}"
    stack.send("payments", content=json_body(order=order, path=str(note)))
    return note


def _started(note):
    return float(until(lambda: note.exists() and note.read_text(), 300))


def _milliseconds_to_go_on(stack, orders, rate):
    """Deliveries are sent on time, whether or not the flows of earlier ones have gone on."""
    began, notes = time.time(), {}
    for number, order in enumerate(orders):
        due = began + number / rate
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


def _at_rest(stack, settling):
    """The percent of a core in the last part of a quiet time, and the memory at its end."""
    time.sleep(settling)
    before = cpu_seconds(stack.tree()).total()
    time.sleep(_RESTING_SECONDS)
    used = cpu_seconds(stack.tree()).total() - before
    return 100 * used / _RESTING_SECONDS, memory_mib(stack.tree())


def paused(seconds):
    with contenders.project(_PROJECT) as stack:
        stack.up().send("bench", {"order": "first"})
        _started(_pay(stack, "first"))
        idle_cpu, idle = _at_rest(stack, seconds)
        began = time.monotonic()
        with memory_samples(stack.tree) as filling:
            first, second, *orders = _fill(stack)
        count = stack.get("flows/bench")["paused"]
        rate = count / (time.monotonic() - began)
        time.sleep(_RESTING_SECONDS)
        soon = pss_mib(stack.tree())
        cpu, memory = _at_rest(stack, _SETTLING_SECONDS)
        with memory_samples(stack.tree) as waking:
            slow = _milliseconds_to_go_on(stack, orders[:_DELIVERIES], 5)
            fast = _milliseconds_to_go_on(stack, orders[_DELIVERIES:], 20)
        restart = _restart(stack, first, cached=True)
        time.sleep(seconds)
        restarted = pss_mib(stack.tree())
        rebuild = _restart(stack, second, cached=False)
    return {
        "paused triggers": count,
        "pausing them (triggers/s)": rate,
        "memory at rest before (MiB PSS)": idle.total(),
        "more with them, after a quiet minute (MiB PSS)": soon - idle.total(),
        "more after ten quiet minutes (MiB PSS)": memory.total() - idle.total(),
        **{f"  of that, {name}": memory[name] - idle[name] for name in sorted(idle)},
        "the most more while they were pausing (MiB PSS)": max(filling) - idle.total(),
        "the most more while deliveries came (MiB PSS)": max(waking) - idle.total(),
        "more after a restart (MiB PSS)": restarted - idle.total(),
        "CPU at rest before (% of a core)": idle_cpu,
        "CPU at rest with them (% of a core)": cpu,
        "a delivery to the next step's start, at 5/s, p50 (ms)": statistics.median(slow),
        "the same, p99 (ms)": percentile(slow, 99),
        "then at 20/s, p50 (ms)": statistics.median(fast),
        "then at 20/s, p99 (ms)": percentile(fast, 99),
        "restart until a delivery has let its flow go on (s)": restart,
        "the same without the cache of pauses (s)": rebuild,
    }
