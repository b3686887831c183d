"""State, emitted events and batches."""

import asyncio
import json
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import contenders
from benchmarks.concurrency import KEYS
from benchmarks.load import in_turn, json_body, numbered, posting, wrk
from benchmarks.requests import percentile
from benchmarks.throughput import PATH, end_to_end, worked_off
from benchmarks.usage import memory_mib, memory_samples
from tests.harness.stack import ADMIN_TOKEN, flow
from tests.harness.waiting import until

EMITTED, MANY_KEYS, BACKLOG = 100_000, 1_000_000, 200_000
_KEY = 'key = "json:key"'
_TOPIC = f"[topics.counted]\n{_KEY}\n"
_SECOND = f'[flows.second]\ntopic = "counted"\nsteps = {contenders.NOTHING}\n'


def _step(name):
    return f'[{{ python = "bench:{name}" }}]'


def _over(keys):
    return in_turn((PATH, json_body(key=key)) for key in range(keys))


def emit_and_state(seconds):
    """The clock stops when the second flow has ended each trigger's event."""
    plain = end_to_end(contenders.tidegate(), seconds)
    toml = flow("bench", steps=_step("count_and_emit"), webhook=_KEY) + _TOPIC + _SECOND
    with contenders.up(toml) as first:
        # Each delivery makes two successes.
        both = first._replace(finished=lambda: first.finished() // 2)
        worked_off(both, 2, _over(KEYS))
        rate = worked_off(both, seconds, _over(KEYS))
    return {
        "state and an event to a second flow (triggers/s)": rate,
        "plain end to end (triggers/s)": plain,
        "ratio": rate / plain,
    }


def posted_events(seconds):
    with contenders.project(_TOPIC) as stack:
        script = (
            f'{posting(json_body(key=1))}\nwrk.headers["Authorization"] = "Bearer {ADMIN_TOKEN}"'
        )
        rate = wrk(stack.up().port, "/api/topics/counted", seconds, script).rate
    return {"events added through the API (requests/s)": rate}


def _starts_while(stack, busy):
    """Sends on time, whether or not the earlier ones have started."""
    notes = {}
    while busy():
        notes[note := stack.folder / f"note-{len(notes)}"] = time.time()
        stack.send("stamp", content=str(note))
        time.sleep(0.02)
    read = (float(until(lambda n=note: n.exists() and n.read_text())) for note in notes)
    return [1000 * (started - sent) for started, sent in zip(read, notes.values(), strict=True)]


def many_events(_seconds):
    toml = flow("bench", steps=_step("emit_many")) + _TOPIC + contenders.STAMP
    with contenders.project(toml) as stack, ThreadPoolExecutor(1) as pool:
        stack.up().settled(stack.send("bench", {"count": 1}))
        stack.settled(stack.send("stamp", content=str(stack.folder / "note")))
        before, began = memory_mib(stack.tree()), time.monotonic()

        def stored():
            most = before.copy()
            stack.send("bench", {"count": EMITTED})
            while contenders.received(stack.data, "counted") <= EMITTED:
                time.sleep(0.25)
                most |= memory_mib(stack.tree())
            return time.monotonic() - began, most

        storing = pool.submit(stored)
        waits = _starts_while(stack, lambda: not storing.done())
        took, most = storing.result()
    return {
        "100,000 events of 1 KB, from the POST until all can be read (s)": took,
        "another flow's start meanwhile, p50 (ms)": statistics.median(waits),
        "the same, p99 (ms)": percentile(waits, 99),
        **{
            f"most more memory, {name} (MiB PSS)": most[name] - before[name]
            for name in sorted(before)
        },
    }


async def _to_a_subscriber(stack, count):
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.port)
    writer.write(
        b"GET /api/events?topic=counted HTTP/1.1\r\nHost: bench\r\n"
        + f"Authorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode()
    )
    await reader.readuntil(b"id: ")
    took = []
    for _ in range(count):
        sending = asyncio.create_task(asyncio.to_thread(stack.send, "bench", {}))
        await reader.readuntil(b"data: ")
        event, arrived = await reader.readline(), time.time()
        took.append(1000 * (arrived - json.loads(event)["data"]["at"]))
        await sending
        await asyncio.sleep(0.1)
    writer.close()
    return took


def subscriber(seconds):
    with contenders.project(flow("bench", steps=_step("emit_time")) + _TOPIC) as stack:
        took = asyncio.run(_to_a_subscriber(stack.up(), 10 * seconds))
    return {
        "from the end of the step to an SSE subscriber, p50 (ms)": statistics.median(took),
        "the same, p99 (ms)": percentile(took, 99),
    }


def _takeover(stack, *, cached):
    """Seconds from `kill -9` until a key's count has gone on from its state."""
    before, runner = stack.get("flows/bench/state", key=7)["n"], stack.pid("serve runner")
    for file in () if cached else (stack.data / "states").glob("runner*"):
        file.unlink()
    began = time.monotonic()
    os.kill(runner, signal.SIGKILL)
    trigger = stack.send("bench", {"key": 7})
    until(lambda: stack.settled(trigger)["status"] == "SUCCESS", 300)
    took = time.monotonic() - began
    assert stack.get("flows/bench/state", key=7)["n"] == before + 1
    return took


def many_states(seconds):
    with contenders.up(flow("bench", steps=_step("count"), webhook=_KEY)) as contender:
        stack, prefixes = contender.stack, []
        worked_off(contender, 2, _over(KEYS))
        few = worked_off(contender, seconds, _over(KEYS))
        before, goal = memory_mib(stack.tree()), contender.finished()
        while sum(prefixes) < MANY_KEYS:
            script = numbered(PATH, json_body(100, key=f"{len(prefixes)}-NUMBER"))
            prefixes.append(wrk(stack.port, PATH, 10, script).requests)
        until(lambda: contender.finished() >= goal + sum(prefixes), 900)
        # Each request is for another key, and they are spread over all that have a state.
        keys = [
            f"{prefix}-{100_001 + number}"
            for number in range(0, min(prefixes) - 100, 10)
            for prefix in range(len(prefixes))
        ]
        many = worked_off(contender, seconds, in_turn((PATH, json_body(key=key)) for key in keys))
        after = memory_mib(stack.tree())
        disk = sum(file.stat().st_size for file in (stack.data / "states").glob("runner*"))
        takeovers = _takeover(stack, cached=True), _takeover(stack, cached=False)
    return {
        "5,000 keys with state (triggers/s)": few,
        "a million keys with state (triggers/s)": many,
        "ratio": many / few,
        "kill -9 of the runner until a key goes on (s)": takeovers[0],
        "the same without its file of states (s)": takeovers[1],
        "the runner's file for each key (bytes)": disk / sum(prefixes),
        **{f"more memory, {name} (MiB PSS)": after[name] - before[name] for name in sorted(before)},
    }


def _draining(rule, keys):
    toml = flow("bench", rule, steps=contenders.NOTHING, webhook=_KEY if keys > 1 else "")
    with contenders.up(toml, active=False) as contender:
        stack, count = contender.stack, 0
        while count < BACKLOG:
            count += wrk(stack.port, PATH, 5, _over(keys)).requests
        until(lambda: stack.get("flows/bench")["waiting"] >= count, 120)
        began = time.monotonic()
        with memory_samples(stack.tree) as samples:
            stack.post("flows/bench/activate")
            until(lambda: contender.finished() > count, 600)
            return count / (time.monotonic() - began), max(samples)


def batches(_seconds):
    figures = {}
    for label, keys in (("one key", 1), ("50 keys", 50)):
        single, _ = _draining("", keys)
        batched, memory = _draining("batch = { size = 1000 }", keys)
        figures |= {
            f"{label}: a backlog in single cycles (triggers/s)": single,
            f"{label}: in batches of 1,000 (triggers/s)": batched,
            f"{label}: ratio": batched / single,
            f"{label}: most memory with batches (MiB PSS)": memory,
        }
    return figures
