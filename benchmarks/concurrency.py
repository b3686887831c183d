"""Steps that wait for 100 ms, over 5,000 keys, beside the peers.

`under_load` and `cpu_at_steady_rate` take any one contender, such as `keyed("wait", 1000)`.
"""

import time

import psutil

from benchmarks import contenders
from benchmarks.footprint import pss_mib
from benchmarks.load import in_turn, json_body, posting, wrk
from benchmarks.paced import paced
from benchmarks.slow_server import slow_server
from benchmarks.throughput import PATH, worked_off
from benchmarks.usage import cpu_seconds, memory_samples
from tests.harness.stack import TIDEGATE, flow
from tests.harness.waiting import until

KEYS = 5000
IN_FLIGHT = 1000
THREADS = 200
STEADY_RATE = 100
BACKLOG = 1_000_000


def keyed(step, concurrency, lanes=1, command=TIDEGATE):
    """Tidegate with one keyed flow. `step` is a function of `steps.py`, or a URL to post to."""
    action = f'http = {{ url = "{step}" }}' if "://" in step else f'python = "bench:{step}"'
    limit = f"concurrency = {concurrency}" if concurrency else ""
    webhook = f'key = "json:key"\nlanes = {lanes}'
    toml = flow("bench", limit, steps=f"[{{ {action} }}]", webhook=webhook)
    return contenders.up(toml, command=command)


def _requests(contender):
    return [(contender.path.format(key=key), json_body(key=key)) for key in range(KEYS)]


def _rate(contender, seconds):
    return worked_off(contender, seconds, in_turn(_requests(contender)))


def under_load(start, seconds):
    """Triggers a second until the last outcome is stored, and the most MiB of all processes."""
    with start as contender:
        _rate(contender, 1)
        with memory_samples(contender.processes) as samples:
            return _rate(contender, seconds), max(samples)


def cpu_at_steady_rate(start, seconds):
    """Milliseconds of CPU for each trigger, by process."""
    with start as contender:
        requests, done = _requests(contender), contender.finished()

        def send(seconds):
            answers = paced(contender.port, requests, STEADY_RATE, seconds, connections=16)
            assert {status for status, _ in answers} <= {200, 202}
            return len(answers)

        warm_up = send(2)
        before = cpu_seconds(contender.processes())
        count = send(seconds)
        # As much work was under way at the first reading as at this one.
        after = cpu_seconds(contender.processes())
        until(lambda: contender.finished() - done >= warm_up + count, 2, "it to have kept up")
    return {name: 1000 * (after[name] - before[name]) / count for name in sorted(after)}


def _beside(seconds, **starts):
    rates, figures = {}, {}
    for name, start in starts.items():
        rates[name], memory = under_load(start, seconds)
        figures[f"{name} (triggers/s)"] = rates[name]
        figures[f"{name}, most memory of all processes (MiB PSS)"] = memory
    ours = rates.pop("Tidegate")
    return figures | ({"ratio to the fastest peer": ours / max(rates.values())} if rates else {})


def async_step(seconds):
    return _beside(
        seconds,
        Tidegate=keyed("wait", IN_FLIGHT),
        taskiq=contenders.taskiq("wait", IN_FLIGHT),
        Restate=contenders.restate("wait", IN_FLIGHT),
    )


def http_step(seconds):
    with slow_server() as url:
        return _beside(
            seconds,
            Tidegate=keyed(url, IN_FLIGHT),
            taskiq=contenders.taskiq("call", IN_FLIGHT, url),
        )


def three_steps(seconds):
    """Both keep a journal of the steps."""
    steps = f"""[{", ".join(3 * ['{ python = "bench:wait" }'])}]"""
    settings = f"concurrency = {IN_FLIGHT}", "auto_commit = true"
    return _beside(
        seconds,
        Tidegate=contenders.up(flow("bench", *settings, steps=steps, webhook='key = "json:key"')),
        Restate=contenders.restate("three_steps", IN_FLIGHT),
    )


def sync_step(seconds):
    """Triggers arrive far faster than the threads can take them, so the load is shorter."""
    return _beside(max(1, seconds // 2), Tidegate=keyed("block", THREADS))


def _steady(seconds, tidegate, step):
    ours = cpu_at_steady_rate(tidegate, seconds)
    total = sum(ours.values())
    # One worker is enough for this rate, and a second would only add its own cost.
    peers = contenders.taskiq(step, IN_FLIGHT, workers=1), contenders.restate(step, IN_FLIGHT)
    taskiq, restate = (sum(cpu_at_steady_rate(peer, seconds).values()) for peer in peers)
    return {
        "CPU for each trigger at 100/s, Tidegate (ms)": total,
        **{f"  of that, {name}": used for name, used in ours.items()},
        "the same, taskiq (ms)": taskiq,
        "the same, Restate (ms)": restate,
        "ratio to taskiq": total / taskiq,
    }


def steady(seconds):
    return _steady(seconds, keyed("wait", IN_FLIGHT), "wait")


def steady_empty(seconds):
    """A step that does nothing, in a flow without a key or `concurrency`."""
    return _steady(seconds, contenders.tidegate(), "nothing")


def _other_keys_finish(contender):
    """Sends triggers of some keys that are not held, and waits for their outcomes."""
    goal = contender.finished() + 20
    for key in range(20):
        contender.stack.send("bench", content=json_body(key=key))
    until(lambda: contender.finished() >= goal, 600)


def _hold_a_key(contender, backlog):
    stack, body = contender.stack, json_body(key="held")
    head = stack.send("bench", content=body)
    until(lambda: stack.get(f"triggers/{head}").get("lastError"))
    while backlog > 0:
        backlog -= wrk(stack.port, PATH, 2, posting(body)).requests
    _other_keys_finish(contender)


def held_key(seconds, backlog=BACKLOG):
    with keyed("wait_unless_held", IN_FLIGHT) as contender:

        def runner():
            return psutil.Process(contender.stack.pid("serve runner"))

        first = runner()
        _rate(contender, 1)
        before, memory_before = _rate(contender, seconds), pss_mib([first])
        with memory_samples(lambda: [first]) as samples:
            _hold_a_key(contender, backlog)
            after = _rate(contender, seconds)
        waiting = contender.stack.get("flows/bench")["waiting"]
        assert waiting >= backlog
        killed = time.monotonic()
        first.kill()
        _other_keys_finish(contender)
        return {
            "triggers behind the held key": waiting,
            "other keys before (triggers/s)": before,
            "other keys after (triggers/s)": after,
            "other keys, ratio": after / before,
            "the runner's memory before (MiB PSS)": memory_before,
            "the runner's most memory meanwhile (MiB PSS)": max(samples),
            "the runner's memory after (MiB PSS)": samples[-1],
            "kill -9 of the runner until other keys finish (s)": time.monotonic() - killed,
            "the new runner's memory (MiB PSS)": pss_mib([runner()]),
        }
