"""Senders that keep what they were told."""

import contextlib
import http.client
import itertools
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from chaos.checker import Accepted

HELD = "held"
_SENDERS, _KEYS_EACH = 8, 12
# Each sender has a flow and keys of its own. It is the only one to send those keys.
_SHARES = [
    *(
        (flow, range(sender * _KEYS_EACH, (sender + 1) * _KEYS_EACH))
        for flow in ("orders", "invoices")
        for sender in range(_SENDERS)
    ),
    ("orders", [HELD]),
    ("ledger", [None]),
    ("calls", [None]),
]
MOVING_KEYS = {(flow, key) for flow, keys in _SHARES for key in keys if key != HELD}
_PAUSE = 0.04
_TIMEOUT = 3


def _body(key, dice):
    return {
        "key": key,
        "seconds": 0.3 if dice.random() < 0.02 else dice.uniform(0, 0.02),
        "failures": dice.choices((0, 1, 3), (96, 3, 1))[0],
        # Now and then one that is too large for an event.
        "padding": "x" * (400_000 if dice.random() < 0.001 else dice.randrange(1000)),
    }


class Senders:
    def __init__(self, ports, seed):
        self.accepted, self.answers = [], Counter()
        self._ports, self._seed, self._done = ports, seed, threading.Event()

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(len(_SHARES)) as pool:
            senders = [pool.submit(self._send, *share) for share in _SHARES]
            try:
                yield
            finally:
                self._done.set()
            for sender in senders:
                sender.result()

    def _send(self, flow, keys):
        dice = random.Random(f"{self._seed} {flow} {keys[0]}")
        # A key comes up to three times in a row, so that its triggers wait for each other.
        turns = (key for key in itertools.cycle(keys) for _ in range(dice.randint(1, 3)))
        pause = _PAUSE * (5 if len(keys) == 1 else 1)
        while not self._done.is_set():
            gateway = http.client.HTTPConnection("127.0.0.1", dice.choice(self._ports), _TIMEOUT)
            with contextlib.closing(gateway):
                try:
                    while self._once(gateway, flow, next(turns), dice) and dice.random() > 0.02:
                        if self._done.wait(dice.uniform(0, pause)):
                            return
                except (OSError, http.client.HTTPException):
                    self.answers["none"] += 1
            self._done.wait(_PAUSE)

    def _once(self, gateway, flow, key, dice):
        path = "/api/flow/v1?id=calls" if flow == "calls" else f"/hooks/{flow}"
        body = json.dumps(_body(key, dice))
        gateway.request("POST", path, body, {"Content-Type": "application/json"})
        reply = gateway.getresponse()
        answer = reply.read()
        self.answers[reply.status] += 1
        if reply.status == 200:
            name = "runId" if flow == "calls" else "triggerId"
            self.accepted.append(Accepted(flow, json.loads(answer)[name], key))
        return reply.status == 200
