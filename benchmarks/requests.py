"""Large uploads beside small webhooks, and status polling."""

import statistics
import subprocess
import time

import psutil

from benchmarks import contenders, throughput
from benchmarks.load import json_body, posting, wrk
from tests.harness.stack import flow, url_flow
from tests.harness.waiting import until

UPLOAD = url_flow(
    "upload",
    'variables.sheet = { type = "file", public = true }',
    steps=contenders.NOTHING,
    trigger='when_busy = "queue"',
)


def percentile(values, percent):
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def uploads(_seconds):
    with contenders.project(flow("bench", steps=contenders.NOTHING) + UPLOAD) as stack:
        stack.up().settled(stack.send("bench"))
        (stack.folder / "sheet").write_bytes(b"0123456789" * 2_500_000)
        gateway = psutil.Process(stack.pid("serve gateway"))
        before = peak = gateway.memory_info().rss
        curl = ["curl", "-sf", "-o", "/dev/null", "-F", "sheet=@sheet", "--max-time", "60"]
        address = f"{stack.url}/api/flow/v1?id=upload"
        senders = [subprocess.Popen([*curl, address], cwd=stack.folder) for _ in range(10)]
        took = []
        while any(sender.poll() is None for sender in senders):
            began = time.monotonic()
            stack.send("bench", content=json_body())
            took.append(1000 * (time.monotonic() - began))
            peak = max(peak, gateway.memory_info().rss)
        assert [sender.returncode for sender in senders] == [0] * 10
        until(lambda: stack.get("flows/upload")["counts"]["SUCCESS"] == 10, 60)
        return {
            "ten 25 MB uploads: gateway's extra memory (MiB)": (peak - before) / 2**20,
            "a small webhook meanwhile, p99 (ms)": percentile(took, 99),
        }


def fill(stack, path, count):
    stored = 0
    while stored < count:
        stored += wrk(stack.port, path, 2, posting(json_body())).requests
    return stored


def polling(seconds):
    polled = url_flow("polled", steps=contenders.NOTHING, trigger='when_busy = "queue"')
    with contenders.project(flow("bench", steps=contenders.NOTHING) + polled) as stack:
        stack.up()
        stored = fill(stack, throughput.PATH, 100_000)
        ids = [stack.called("polled") for _ in range(500)]
        stack.settled(ids[-1])
        until(lambda: stack.get("flows/bench")["counts"]["SUCCESS"] >= stored, 120)
        script = (
            f"ids = {{{', '.join(map(repr, ids))}}}\nrequest = function() return wrk.format('GET', "
            "'/api/flow/v1?id=polled&action=status&runId=' .. ids[math.random(#ids)]) end"
        )
        rate = wrk(stack.port, "/", seconds, script).rate
    ceiling = throughput.accepting(contenders.no_store(), seconds)
    return {
        "status polls with 100,000 triggers stored (requests/s)": rate,
        "status polls, ratio to the no-store handler": rate / ceiling,
    }
