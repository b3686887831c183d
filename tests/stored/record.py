"""Records a log in today's format: `python -m tests.stored.record VERSION`.

A recorded file is never changed afterwards, since every later release must open it.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from tests.harness.brokers import stored_events
from tests.harness.stack import Stack, flow, url_flow
from tests.harness.waiting import until

STREAMS = ("TIDEGATE_DEFINITIONS", "TIDEGATE_TRIGGERS", "TIDEGATE_RUNS")
# Commands, since a Python step's traceback would record this machine's paths.
_WORKS, _FAILS = '[{ command = ["echo", "done"] }]', '[{ command = ["test", "-e", "mended"] }]'
_PROJECT = (
    '[policies]\npayload_retention = "36500d"\nhistory_retention = "36500d"\n'
    + flow("orders", steps=_WORKS, webhook='key = "json:key"\nlanes = 2')
    + flow("stops", steps=_FAILS)
    + flow("parks", 'on_error = "park"', steps=_FAILS)
    + url_flow("calls", steps=_WORKS, trigger='when_busy = "queue"')
    + f'[flows.ticks]\nschedule = {{ every = "1s" }}\nsteps = {_WORKS}\n'
)


def record(stack):
    stack.up()
    until(lambda: stack.get("flows/ticks")["counts"]["SUCCESS"])
    assert stack.admin("DELETE", "flows/ticks/schedule").is_success
    done = [stack.settled(stack.send("orders", {"key": key}))["id"] for key in range(3)]
    stack.settled(
        stack.post("triggers/replay", json={"ids": done[:1]})["items"][0]["triggerIds"][0]
    )
    stack.settled(stack.called("calls"))
    stack.settled(stack.post("flows/calls/runs")["triggerId"])
    *waiting, dropped = (stack.send("stops", {"n": n}) for n in range(3))
    until(lambda: not stack.get("flows/stops")["active"])
    parked, unparked = (stack.settled(stack.send("parks", {}))["id"] for _ in range(2))
    stack.post("triggers/discard", json={"ids": [dropped, unparked]})
    until(lambda: stack.get(f"triggers/{unparked}")["status"] == "SKIPPED")
    statuses = {trigger["id"]: trigger["status"] for trigger in stack.get("triggers")["items"]}
    delayed = stack.called("calls", delayMinutes=1440)
    events = [
        [event.pop("natsSubject"), {name: v for name, v in event.items() if name != "storedAt"}]
        for stream in STREAMS
        for event in stored_events(stack.nats, stream)
    ]
    expected = {"statuses": statuses, "waiting": waiting, "parked": parked, "delayed": delayed}
    return [expected, *events]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Stack(folder, _PROJECT)) as up:
        lines = record(up)
        up.stop()
    with Path(__file__).with_name(f"{sys.argv[1]}.jsonl").open("x") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
