"""Senders that keep what they were told."""

import contextlib
import http.client
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from chaos.checker import Accepted

KEYS = 16
_PAUSE = 0.04
_TIMEOUT = 3


class Senders:
    """One for each key, and one that calls the URL trigger."""

    def __init__(self, ports, seed):
        self.accepted, self.answers = [], Counter()
        self._ports, self._seed, self._done = ports, seed, threading.Event()

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(KEYS + 1) as pool:
            senders = [pool.submit(self._send, key) for key in (*range(KEYS), None)]
            try:
                yield
            finally:
                self._done.set()
            for sender in senders:
                sender.result()

    def _send(self, key):
        dice = random.Random(f"{self._seed} {key}")
        while not self._done.is_set():
            gateway = http.client.HTTPConnection("127.0.0.1", dice.choice(self._ports), _TIMEOUT)
            with contextlib.closing(gateway):
                try:
                    while self._once(gateway, key, dice) and dice.random() > 0.02:
                        if self._done.wait(dice.uniform(0, _PAUSE * (5 if key is None else 1))):
                            return
                except (OSError, http.client.HTTPException):
                    self.answers["none"] += 1
            self._done.wait(_PAUSE)

    def _once(self, gateway, key, dice):
        path = "/api/flow/v1?id=calls" if key is None else "/hooks/orders"
        # Now and then one that is too large for an event.
        padding = "x" * (400_000 if dice.random() < 0.001 else dice.randrange(1000))
        body = json.dumps({"key": key, "padding": padding})
        gateway.request("POST", path, body, {"Content-Type": "application/json"})
        reply = gateway.getresponse()
        answer = reply.read()
        self.answers[reply.status] += 1
        if reply.status == 200:
            flow, name = ("calls", "runId") if key is None else ("orders", "triggerId")
            self.accepted.append(Accepted(flow, json.loads(answer)[name], key))
        return reply.status == 200
