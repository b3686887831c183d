"""Records what users store with today's code: `python -m tests.released.record NAME`.

The folder gets a backup, the data folder as `kill -9` left it, the project file, and what the API
said at that moment. It is never changed afterwards, since every later release must open it.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import nats

from tests.harness.brokers import stored_events
from tests.harness.stack import Stack, alive, flow, url_flow
from tests.harness.waiting import until

LARGE = bytes(range(256)) * 400
# Commands, since a Python step's traceback would record this machine's paths. Each cycle that
# succeeds leaves its flow and trigger in the file `ran`.
_NOTE = "echo $TIDEGATE_FLOW $TIDEGATE_TRIGGER_ID | tee -a ran"
_WORKS, _FAILS, _HANGS = (
    json.dumps(["sh", "-c", script]).join(("[{ command = ", " }]"))
    for script in (
        _NOTE,
        f"test -e mended && {_NOTE}",
        f"if grep -q hang && test ! -e mended; then sleep 600; fi; {_NOTE}",
    )
)
_FIRST = '{ command = ["sh", "-c", "echo first $TIDEGATE_TRIGGER_ID >> ran"], once = true }'
_WAIT = '{ wait_for = { webhook = "payments", key = "1", timeout = "365d" } }'
_HALF_DONE, _PAUSES = f"[{_FIRST}, {_FAILS[1:]}", f"[{_FIRST}, {_WAIT}, {_WORKS[1:]}"
_COUNTING = """def count(ctx):
    ctx.state["n"] = ctx.state.get("n", 0) + 1
    ctx.emit("counted", ctx.state["n"])
"""
_FLOWS = (
    flow("orders", steps=_WORKS, webhook='key = "json:key"\nlanes = 4\ndedupe = "json:id"')
    + flow("rests", steps=_WORKS)
    + flow("hangs", steps=_HANGS)
    + flow("stops", steps=_FAILS)
    + flow("retries", 'retry = { delay = "36000d" }', steps=_FAILS)
    + flow("parks", 'on_error = "park"', steps=_FAILS)
    + flow("alarms", 'on_failure = "alarmed"', steps=_FAILS)
    + url_flow("calls", steps=_WORKS, trigger='when_busy = "queue"')
    + flow("holds", steps=_HALF_DONE, webhook='key = "json:key"\nlabels = { key = "json:key" }')
    + flow("pauses", steps=_PAUSES)
    + '[webhooks.payments]\npath = "payments"\npublic = true\nkey = "json:key"\n'
    + flow("batches", "batch = { size = 2 }", steps=_FAILS)
    + flow("counts", steps='[{ python = "counting:count" }]')
    + f'[topics.counted]\n[flows.hears]\ntopic = "counted"\nsteps = {_WORKS}\n'
    + f"[flows.alarmed]\nsteps = {_WORKS}\n"
    + f'[flows.ticks]\nschedule = {{ every = "1s" }}\nsteps = {_WORKS}\n'
    + '[webhooks.generated]\ntoken = "from-the-file"\n'
    + f'[flows.generated]\nwebhook = "generated"\nsteps = {_WORKS}\n'
    + 'url_trigger = { token = "from-the-file" }\n'
    # Too large for one event, so the definitions are stored as an object.
    + f'[variables.large]\ndescription = "{"x" * 300_000}"\n'
)


def _project(retention):
    kept = "".join(f'{key} = "{retention}"\n' for key in ("payload_retention", "history_retention"))
    idle = "".join(f'{key} = "36500d"\n' for key in ("unattached", "inactive", "dedupe_window"))
    return f'plan = "any"\n[plans.any]\n[policies]\n{kept}{idle}{_FLOWS}'


def _types(stack):
    return {event["type"] for event in stored_events(stack.nats, "TIDEGATE_RUNS")}


def _cap_triggers(stack, cap=None):
    """By default at what is stored, which makes the store full. Gives the cap from before."""

    async def update():
        async with await nats.connect(stack.nats) as client:
            info = await client.jetstream().stream_info("TIDEGATE_TRIGGERS")
            config = replace(info.config, max_bytes=cap or info.state.bytes)
            await client.jetstream().update_stream(config)
            return info.config.max_bytes

    return asyncio.run(update())


def _expire_some(stack):
    """Leaves both kinds of retention in the log, with a lane and a parked trigger restated."""
    until(lambda: stack.get("flows/ticks")["counts"]["SUCCESS"])
    assert stack.admin("DELETE", "flows/ticks/schedule").is_success
    stack.settled(stack.send("rests"))
    parked = stack.settled(stack.send("parks", content=LARGE))["id"]
    stack.apply(_project("3s"))
    until(lambda: {"LaneRestated", "HistoryExpired", "PayloadsExpired"} <= _types(stack))
    stack.apply(_project("36500d"))
    return parked


def _leave_steps_unfinished(stack):
    """Leaves a held key and a pause with journals, a failed batch, a state and an erasure."""
    held = [stack.send("holds", {"key": 1}) for _ in range(2)]
    stack.post("flows/batches/deactivate")
    batch = [stack.send("batches", {"n": n}) for n in range(2)]
    stack.post("flows/batches/activate")
    paused = stack.send("pauses", content=LARGE)
    until(lambda: stack.get(f"triggers/{paused}")["status"] == "SCHEDULED")
    until(lambda: all(stack.get(f"triggers/{one[0]}")["lastError"] for one in (held, batch)))
    stack.settled(stack.send("counts"))
    until(lambda: stack.get("flows/hears")["counts"]["SUCCESS"] == 1)
    erased = stack.settled(stack.send("rests", {"private": 1}))["id"]
    stack.post("triggers/erase", json={"ids": [erased]})
    return {"held": held, "batch": batch, "paused": paused, "erased": erased}


def record(stack, target):
    (stack.folder / "counting.py").write_text(_COUNTING)
    stack.up()
    parked = _expire_some(stack)
    done = [stack.settled(stack.send("orders", {"key": n, "id": n}))["id"] for n in range(4)]
    stack.settled(
        stack.post("triggers/replay", json={"ids": done[:1]})["items"][0]["triggerIds"][0]
    )
    stack.settled(stack.called("calls"))
    stack.settled(stack.post("flows/calls/runs")["triggerId"])
    stack.post(f"runs/{stack.running(stack.send('hangs', 'hang'))}/cancel")
    token = stack.post("webhooks/generated/token")["token"]
    for name in ("orders", "hangs", "alarms"):
        stack.post(f"flows/{name}/deactivate")
    # For each flow, its unfinished triggers with their keys, in the order in which they must run.
    waiting = {"orders": [[stack.send("orders", {"key": n % 6}), n % 6] for n in range(18)]}
    for name, bodies in {
        "hangs": [b"1", b"2", b"hang", b"4"],
        "stops": [b"1", b"dropped", LARGE],
        "retries": [b"1", b"2"],
        "alarms": [b"1"],
    }.items():
        waiting[name] = [[stack.send(name, content=body), 0] for body in bodies]
    unparked = stack.settled(stack.send("parks", {}))["id"]
    until(lambda: not stack.get("flows/stops")["active"])
    until(lambda: stack.get(f"triggers/{waiting['retries'][0][0]}")["runs"][0]["retryAt"])
    dropped = [waiting["stops"].pop(1)[0], waiting["orders"].pop(7)[0], unparked]
    stack.post("triggers/discard", json={"ids": dropped})
    delayed = stack.called("calls", delayMinutes=1440)
    stack.post("flows/hangs/activate")
    del waiting["hangs"][:2]
    stack.running(waiting["hangs"][0][0])
    steps = _leave_steps_unfinished(stack)
    # With a full store, the queue service cannot relay this one's event.
    stack.post("flows/counts/deactivate")
    counted = stack.send("counts")
    cap = _cap_triggers(stack)
    stack.post("flows/counts/activate")
    until(lambda: stack.get(f"triggers/{counted}")["status"] == "SUCCESS")
    stack.post("flows/alarms/activate")
    until(lambda: stack.get(f"triggers/{waiting['alarms'][0][0]}")["lastError"])
    until(lambda: not stack.get("flows/alarms")["active"])
    # The runner would raise the pending alarm as soon as there is room.
    for service in ("runner", "queue"):
        os.kill(stack.pid(f"serve {service}"), signal.SIGSTOP)
    _cap_triggers(stack, cap)
    assert {"RunProgressed", "LaneRestated", "HistoryExpired", "PayloadsExpired"} <= _types(stack)
    triggers = stack.get("triggers", limit=1000)["items"]
    timed = (delayed, steps["paused"])
    expected = {
        "statuses": {one["id"]: one["status"] for one in triggers if one["id"] not in timed},
        "steps": steps,
        "waiting": waiting,
        "parked": parked,
        "delayed": delayed,
        "repeated": done[1],
        "token": token,
        "webhook": stack.get("webhooks/generated")["url"].removeprefix(stack.url),
        "url": stack.get("flows/generated")["url"].removeprefix(stack.url),
    }
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    stack.cli("backup", target / "backup.zip")
    pids = [process.pid for process in stack.tree()]
    stack.stop(signal.SIGKILL)
    until(lambda: not any(map(alive, pids)))
    with tarfile.open(target / "project.tar.gz", "w:gz") as tar:
        # The rest of the data folder holds only this machine's paths and passwords.
        for name in (
            "tidegate.toml",
            "counting.py",
            *(f".tidegate/{n}" for n in ("broker/store", "projection")),
        ):
            tar.add(stack.folder / name, name)


if __name__ == "__main__":
    (recorded := Path(__file__).with_name("stored") / sys.argv[1]).mkdir()
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Stack(folder, _project("36500d"))) as project,
        ):
            record(project, recorded)
    except BaseException:
        shutil.rmtree(recorded)
        raise
