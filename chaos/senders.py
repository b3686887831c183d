"""Senders that keep what they were told."""

import contextlib
import http.client
import itertools
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from chaos.checker import UNRECORDED_SECONDS
from chaos.evidence import Accepted, Delivery, Wait

HELD = "held"
_SENDERS, _KEYS_EACH = 8, 12
_JOURNALLED = ("shipments", "parcels")
# The cycles of these keys go on for so long after their journalled steps that no crash excuses
# a repeat of those. The trial does not wait for these keys after a fault.
_SLOW_KEYS = [f"slow {number}" for number in range(48)]
_SLOW_SECONDS = 2 * UNRECORDED_SECONDS
# Each sender has a flow, keys that no other one sends, and a longest time between requests.
_SHARES = [
    *(
        (flow, range(sender * _KEYS_EACH, (sender + 1) * _KEYS_EACH), 0.04)
        for flow in ("orders", "invoices")
        for sender in range(_SENDERS)
    ),
    *((flow, range(4), 0.08) for flow in _JOURNALLED),
    *((flow, _SLOW_KEYS, 0.3) for flow in _JOURNALLED),
    ("orders", [HELD], 0.2),
    ("ledger", [None], 0.2),
    ("calls", [None], 0.2),
]
_SHOPPERS, _CART_KEYS = 12, 4
MOVING_KEYS = {
    *((flow, key) for flow, keys, _ in _SHARES for key in keys if key not in (HELD, *_SLOW_KEYS)),
    *(("carts", key) for key in range(_CART_KEYS)),
}
# A delivery that is sent this many seconds before or after its timeout races with it.
RACE_SECONDS = 0.03
_AFTER_FAILURE, _TIMEOUT = 0.04, 3


def _body(key, dice):
    seconds = 0.3 if dice.random() < 0.02 else dice.uniform(0, 0.02)
    failures = dice.choices((0, 1, 3), (96, 3, 1))[0]
    if key in _SLOW_KEYS:
        seconds, failures = _SLOW_SECONDS, min(failures, 1)
    return {
        "key": key,
        "seconds": seconds,
        "failures": failures,
        # Now and then one that is too large for an event.
        "padding": "x" * (400_000 if dice.random() < 0.001 else dice.randrange(1000)),
    }


class _Line:
    """One sender's connection. It goes to any gateway after a failure, and now and then anyway."""

    def __init__(self, ports, dice, answers):
        self.dice, self._ports, self._answers, self._gateway = dice, ports, answers, None

    def post(self, path, body):
        """Gives the reply to a 200, or None."""
        self._gateway = gateway = self._gateway or http.client.HTTPConnection(
            "127.0.0.1", self.dice.choice(self._ports), _TIMEOUT
        )
        try:
            gateway.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            reply = gateway.getresponse()
            status, answer = reply.status, reply.read()
        except (OSError, http.client.HTTPException):
            status = "none"
        self._answers[status] += 1
        if status != 200 or self.dice.random() < 0.02:
            self.close()
        if status == 200:
            return json.loads(answer)
        time.sleep(_AFTER_FAILURE)
        return None

    def close(self):
        if self._gateway:
            self._gateway.close()
        self._gateway = None


class Senders:
    def __init__(self, ports, seed):
        self.accepted, self.waits, self.answers = [], [], Counter()
        self._ports, self._seed, self._done = ports, seed, threading.Event()

    @contextlib.contextmanager
    def running(self):
        jobs = [(self._send, *share) for share in _SHARES]
        jobs += [(self._shop, number) for number in range(_SHOPPERS)]
        with ThreadPoolExecutor(len(jobs)) as pool:
            senders = [pool.submit(self._work, number, *job) for number, job in enumerate(jobs)]
            try:
                yield
            finally:
                self._done.set()
            for sender in senders:
                sender.result()

    def _work(self, number, job, *arguments):
        dice = random.Random(f"{self._seed} {number}")
        with contextlib.closing(_Line(self._ports, dice, self.answers)) as line:
            job(line, *arguments)

    def _trigger(self, line, flow, key, **more):
        """Gives the trigger's id if it was accepted."""
        path = "/api/flow/v1?id=calls" if flow == "calls" else f"/hooks/{flow}"
        if reply := line.post(path, _body(key, line.dice) | more):
            self.accepted.append(accepted := Accepted(flow, reply[_id_field(flow)], key))
            return accepted.id
        return None

    def _send(self, line, flow, keys, pause):
        # A key comes up to three times in a row, so that its triggers wait for each other.
        most = 1 if keys is _SLOW_KEYS else 3
        turns = (key for key in itertools.cycle(keys) for _ in range(line.dice.randint(1, most)))
        while not self._done.wait(line.dice.uniform(0, pause)):
            self._trigger(line, flow, next(turns))

    def _shop(self, line, shopper):
        """Sends carts that wait for a payment, and pays most of them just as they time out."""
        dice, orders = line.dice, (f"{shopper}-{number}" for number in itertools.count())
        while not self._done.is_set():
            order, soon = next(orders), time.time() + dice.uniform(0.2, 0.9)
            way = dice.choices(("at the timeout", "at any time", "never", "surely"), (7, 1, 1, 1))[
                0
            ]
            # If the payment does not wake such a cart, it is still paused when the trial ends.
            timeout = round(soon + 3600 * (way == "surely"), 3)
            written = datetime.fromtimestamp(timeout, UTC).isoformat()
            key, deliveries = shopper % _CART_KEYS, []
            if trigger_id := self._trigger(line, "carts", key, order=order, timeout=written):
                self.waits.append(Wait(trigger_id, timeout, deliveries))
            if way == "at the timeout":
                # Storing it takes a moment, so the closest races begin a little early.
                _pay(line, order, soon + RACE_SECONDS * dice.uniform(-1, 0.2), deliveries)
            elif way != "never":
                for _ in range(2):
                    _pay(line, order, dice.uniform(time.time(), soon + 0.2), deliveries)
            while way == "surely" and not any(one.accepted for one in deliveries):
                assert time.time() < soon + 120, "no gateway takes a payment"
                _pay(line, order, 0, deliveries)


def _id_field(flow):
    return "runId" if flow == "calls" else "triggerId"


def _pay(line, order, when, deliveries):
    time.sleep(max(0, when - time.time()))
    name, sent = f"{order} #{len(deliveries) + 1}", time.time()
    reply = line.post("/hooks/payments", {"order": order, "name": name})
    deliveries.append(Delivery(name, sent, reply and time.time()))
