"""Signatures and dedupe, lanes, replies, fairness and retention."""

import asyncio
import hmac
import statistics
import time

import nats
import psutil

from benchmarks import contenders, throughput
from benchmarks.footprint import pss_mib
from benchmarks.load import json_body, posting, wrk
from benchmarks.requests import fill, percentile
from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate.model import subjects
from tidegate.store.log import Log, unique
from tidegate.store.requester import Message

SECRET = "benchmark-secret"
SIGNED = '[variables]\nkey = { type = "secret", env = "KEY" }\n' + flow(
    "bench", steps=contenders.NOTHING, webhook='verify = { scheme = "github", secret = "${key}" }'
)
_UNKNOWN_EVENT = b'{"type":"Filler","time":"2026-01-01T00:00:00Z","data":{}}'
REPLIES = flow("quiet", steps='[{ python = "bench:reply" }]', webhook='reply = "flow"')


def _signed_script(first):
    """The same signed body each time, under a new delivery id."""
    digest = hmac.new(SECRET.encode(), json_body().encode(), "sha256").hexdigest()
    return f"""{posting(json_body())}
        wrk.headers["X-Hub-Signature-256"] = "sha256={digest}"
        n = {first}
        request = function()
          n = n + 1
          wrk.headers["X-GitHub-Delivery"] = tostring(n)
          return wrk.format()
        end"""


def signed(seconds):
    with contenders.project(SIGNED, env={"KEY": SECRET}) as stack:
        stack.up().post("flows/bench/deactivate")
        wrk(stack.port, throughput.PATH, 2, _signed_script(0))
        load = wrk(stack.port, throughput.PATH, seconds, _signed_script(10**9))
        assert stack.get("flows/bench")["waiting"] >= load.requests
    plain = throughput.accepting(contenders.tidegate(active=False), seconds)
    return {
        "accepting with signature check and dedupe (requests/s)": load.rate,
        "the same, ratio to plain accepting": load.rate / plain,
    }


def dedupe_memory(_seconds):
    return {
        "broker's memory for a million dedupe keys (MiB)": asyncio.run(_keys(True))
        - asyncio.run(_keys(False))
    }


async def _keys(with_keys):
    """The broker's memory after a restart with a million small triggers, stored as gateways do."""
    with contenders.project("") as stack:
        client, log = await nats.connect(stack.up().nats), Log("bench")
        await log.attach(client)
        for batch in range(1000):
            keys = [unique(f"{batch:010}{n:010}") if with_keys else None for n in range(1000)]
            queue = subjects.webhook_queue("none")
            await log.store_batch([Message(queue, _UNKNOWN_EVENT, key) for key in keys], 30)
        await client.close()
        stack.stop()
        stack.up()
        # Until the projector has read them all and the broker has dropped its read cache.
        until(lambda: stack.admin("GET", "triggers/none").status_code == 404, 120)
        time.sleep(15)
        return pss_mib([psutil.Process(stack.pid("nats-server"))])


def _drain_rate(lanes, count):
    webhook = f'key = "json:key"\nlanes = {lanes}'
    toml = flow("bench", steps='[{ python = "bench:sleep" }]', webhook=webhook)
    with contenders.project(toml) as stack:
        stack.up().post("flows/bench/deactivate")
        for key in range(count):
            stack.send("bench", {"key": key})
        began = time.monotonic()
        stack.post("flows/bench/activate")
        until(lambda: stack.get("flows/bench")["counts"]["SUCCESS"] == count, 120)
        return count / (time.monotonic() - began)


def lanes(seconds):
    one, eight = _drain_rate(1, 45 * seconds), _drain_rate(8, 360 * seconds)
    return {"a 20 ms step, one lane (triggers/s)": one, "8 lanes, ratio to one": eight / one}


def _ask(stack):
    """Milliseconds until the step started, and until the reply was there."""
    began = time.time()
    started = stack.http.post("/hooks/quiet", content=json_body()).json()["started"]
    answered = time.time()
    time.sleep(0.02)
    return 1000 * (started - began), 1000 * (answered - began)


def replies(_seconds):
    with contenders.project(flow("bench", steps=contenders.NOTHING) + REPLIES) as stack:
        stack.up().post("flows/bench/deactivate")
        idle = [_ask(stack) for _ in range(220)][20:]
        fill(stack, throughput.PATH, 100_000)
        stack.post("flows/bench/activate")
        busy = []
        while stack.get("flows/bench")["waiting"]:
            busy += [_ask(stack)[0] for _ in range(10)]
    return {
        "idle: POST to the step's start, p50 (ms)": statistics.median(start for start, _ in idle),
        "idle: a flow's reply, p50 (ms)": statistics.median(reply for _, reply in idle),
        "a quiet flow's start beside a 100,000 backlog, p99 (ms)": percentile(busy, 99),
    }
