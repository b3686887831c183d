"""Senders that keep delivering, and a check of what became of it."""

import contextlib
import itertools
import threading
import time
from collections import Counter

import httpx

from tests.harness.brokers import stored_events
from tests.harness.waiting import until

# Promise 3 allows about 100 ms; the rest is for a loaded machine.
REPEAT_WINDOW = 0.5


class Senders:
    """Each sends one delivery after the other, until the block ends or a minute has passed."""

    def __init__(self, url, hook, count=3):
        self.accepted = [[] for _ in range(count)]
        self.other_codes = Counter()
        self._address = f"{url}/hooks/{hook}"
        self._deadline = time.monotonic() + 60
        self._threads = [threading.Thread(target=self._send, args=(a,)) for a in self.accepted]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.more(30)
        return self

    def __exit__(self, *_):
        self._deadline = 0
        for thread in self._threads:
            thread.join()

    @property
    def ids(self):
        return [trigger_id for accepted in self.accepted for trigger_id in accepted]

    def more(self, count):
        target = len(self.ids) + count
        until(lambda: len(self.ids) >= target, 30, "deliveries to be accepted")

    def _send(self, accepted):
        with httpx.Client(timeout=10, trust_env=False) as http:
            for n in itertools.count():
                if time.monotonic() > self._deadline:
                    return
                with contextlib.suppress(httpx.TransportError):
                    reply = http.post(self._address, json={"n": n, "sleep": 0.002})
                    if reply.status_code == 200:
                        accepted.append(reply.json()["triggerId"])
                    else:
                        self.other_codes[reply.status_code] += 1
                time.sleep(0.01)


def check_promises(stack, nats, flow, senders):
    """Compares what senders were told, what steps saw, what the log holds and what the API says."""
    stored = [e["data"]["triggerId"] for e in stored_events(nats, "TIDEGATE_TRIGGERS")]
    assert set(senders.ids) <= set(stored), "an accepted trigger is not in the log"
    assert set(senders.other_codes) <= {503}
    position = {trigger_id: index for index, trigger_id in enumerate(stored)}
    for accepted in senders.accepted:
        assert accepted == sorted(accepted, key=position.get)

    assert stack.settled(stored[-1])["status"] == "SUCCESS"
    until(lambda: not stack.get("runs", status="RUNNING")["items"])
    status = stack.get(f"flows/{flow}")
    assert status["active"]
    assert {s: n for s, n in status["counts"].items() if n} == {"SUCCESS": len(stored)}

    starts = stack.journal("start", flow=flow)
    assert list(dict.fromkeys(start["id"] for start in starts)) == stored, "out of order"
    assert {start["attempt"] for start in starts} == {1}, "a crash used up an attempt"
    first_start = {}
    for before, after in itertools.pairwise([None, *starts]):
        if before and position[after["id"]] != position[before["id"]] + 1:
            assert after["run"] != before["run"], "cycles overlapped"
            assert before["time"] - first_start[after["id"]] < REPEAT_WINDOW, "too much ran again"
        first_start[after["id"]] = after["time"]

    events = stored_events(nats, "TIDEGATE_RUNS")
    started = [e["data"]["runId"] for e in events if e["type"] == "RunStarted"]
    finished = [e["data"] for e in events if e["type"] == "RunFinished"]
    assert [run["runId"] for run in finished] == started
    assert [t["id"] for run in finished for t in run["triggers"]] == stored
    assert max(len(run["triggers"]) for run in finished) <= 100
    return finished
