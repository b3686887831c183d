"""A minute of steady load, and more load than the broker can store."""

import contextlib
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks import contenders, usage
from benchmarks.footprint import pss_mib
from benchmarks.load import json_body
from benchmarks.paced import paced
from benchmarks.requests import percentile
from benchmarks.throughput import PATH, end_to_end
from tests.harness.brokers import on_broker
from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate.store import streams


def _watched(sample, *load):
    """The load's answers, and the samples of each third of its time."""
    with ProcessPoolExecutor(1) as pool:
        sending, samples = pool.submit(paced, *load), []
        while not sending.done():
            samples.append(sample())
            time.sleep(1)
        third = len(samples) // 3
        return sending.result(), (samples[:third], samples[third:-third], samples[-third:])


def sustained(seconds):
    rate = 0.7 * end_to_end(contenders.tidegate(), seconds)
    with contenders.tidegate() as (port, finished, stack, *_):
        broker, used = stack.pid("nats-server"), {}

        def sample():
            resident = {}
            for process in stack.tree():
                # A spare worker ends after a minute.
                with contextlib.suppress(psutil.NoSuchProcess):
                    resident[process.pid] = process.memory_info().rss / 2**20
                    used[process.pid] = sum(process.cpu_times()[:2])
            return {
                "triggers waiting": stack.get("flows/bench")["waiting"],
                "the broker's memory (MiB RSS)": resident.pop(broker),
                "all other memory (MiB RSS)": sum(resident.values()),
            }

        sample()
        before = sum(used.values())
        answers, thirds = _watched(sample, port, [(PATH, json_body())], rate, 6 * seconds)
        assert {status for status, _ in answers} == {200}
        until(lambda: finished() > len(answers))
        sample()
        cpu = sum(used.values()) - before
    return {
        "sent at 70% of the end-to-end rate (triggers/s)": len(answers) / (6 * seconds),
        "accepting, p99 (ms)": percentile([took for _, took in answers], 99),
        "CPU of all processes for each trigger (µs)": 1e6 * cpu / len(answers),
    } | {
        f"most in third {number}: {name}": max(sample[name] for sample in samples)
        for name in thirds[0][0]
        for number, samples in enumerate(thirds, 1)
    }


def overload(seconds):
    """4,000 connections offer 60 KB bodies as fast as they can, to a broker with slow syncs."""
    with contenders.tidegate(active=False, slow=contenders.SLOW_O_SYNC_TOO) as contender:
        port, stack = contender.port, contender.stack
        gateway = [psutil.Process(stack.pid("serve gateway"))]
        load = (port, [(PATH, json_body(60_000))], 10**6, 2 * seconds, 4000)
        answers, thirds = _watched(lambda: pss_mib(gateway), *load)
        statuses = [status for status, _ in answers]
        assert set(statuses) <= {200, 503}
        until(lambda: stack.get("flows/bench")["waiting"] >= statuses.count(200), 120)
        stored = stack.get("flows/bench")["waiting"]
        stack.send("bench")
    return {
        "answered 200": statuses.count(200),
        "answered 503": statuses.count(503),
        "stored beyond those answered 200": stored - statuses.count(200),
    } | {
        f"most in third {number}: the gateway's memory (MiB PSS)": max(samples)
        for number, samples in enumerate(thirds, 1)
    }


_SOAKED = (
    '[policies]\npayload_retention = "30s"\nhistory_retention = "1m"\ndedupe_window = "30s"\n'
    + flow(
        "bench",
        "concurrency = 50\nauto_commit = true",
        steps='[{ python = "bench:count_and_emit" }, { sleep = "2s" }, '
        '{ python = "bench:nothing" }]',
        webhook='key = "json:key"\nlabels = { key = "json:key" }',
    )
    + f'[topics.counted]\n[flows.listener]\ntopic = "counted"\nsteps = {contenders.NOTHING}\n'
)


def _disk_mib(folder):
    said = subprocess.run(["du", "-sk", folder], capture_output=True, text=True).stdout
    return int(said.split()[0]) / 1024


def soak(seconds):
    """An hour by default, of triggers with keys, state, events, journals and pauses."""
    requests = [(PATH, json_body(key=key)) for key in range(500)]
    with contenders.up(_SOAKED) as contender:
        stack = contender.stack

        def sample():
            time.sleep(seconds / 2)
            memory = usage.memory_mib(stack.tree())
            return {
                "the broker's memory (MiB PSS)": memory.pop("broker"),
                "all other memory (MiB PSS)": sum(memory.values()),
                "the data folder (MiB)": _disk_mib(stack.data),
            }

        answers, thirds = _watched(sample, stack.port, requests, 30, 360 * seconds, 16)
        waiting = sum(one["waiting"] for one in stack.get("flows")["items"])
    return {
        "answered 200": sum(status == 200 for status, _ in answers),
        "answered otherwise": sum(status != 200 for status, _ in answers),
        "waiting at the end": waiting,
    } | {
        f"median of third {number}: {name}": statistics.median(one[name] for one in samples)
        for name in thirds[0][0]
        for number, samples in enumerate(thirds, 1)
    }


def log_size(seconds):
    with contenders.tidegate() as (port, finished, stack, *_):

        def stored():
            async def total(js):
                return sum([(await js.stream_info(name)).state.bytes for name in streams.ALL])

            return on_broker(stack.nats, total)

        before = stored()
        count = len(paced(port, [(PATH, json_body())], 100, seconds, 16))
        until(lambda: finished() > count)
        return {"the log for a delivery of 1 KB at 100/s (bytes)": (stored() - before) / count}
