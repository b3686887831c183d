"""What `tidegate up` costs when it has nothing to do."""

import time

from benchmarks import contenders
from tests.harness.stack import flow


def pss_mib(processes):
    return sum(process.memory_full_info().pss for process in processes) / 2**20


def cpu_percent(processes, seconds):
    def used():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds


def idle(seconds):
    with contenders.project(flow("bench", steps=contenders.NOTHING)) as stack:
        began = time.monotonic()
        stack.up()
        ready = time.monotonic() - began
        assert stack.settled(stack.send("bench"))["status"] == "SUCCESS"
        first = time.monotonic() - began
        time.sleep(2)
        return {
            "start to ready (s)": ready,
            "start to the first SUCCESS (s)": first,
            "idle CPU (% of a core)": cpu_percent(stack.tree(), 2 * seconds),
            "idle memory (MiB PSS)": pss_mib(stack.tree()),
        }
