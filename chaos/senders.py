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
from typing import NamedTuple

from chaos.checker import UNRECORDED_SECONDS
from chaos.evidence import COUNTING, Accepted, Delivery, Wait

HELD = "held"
_JOURNALLED = ("shipments", "parcels")
# The cycles of these keys go on for so long after their journalled steps that no crash excuses
# a repeat of those. The trial does not wait for these keys after a fault.
_SLOW_KEYS = [f"slow {number}" for number in range(48)]
_SLOW_SECONDS = 2 * UNRECORDED_SECONDS
# A delivery that is sent this many seconds before or after its timeout races with it.
RACE_SECONDS = 0.03
_AFTER_FAILURE, _TIMEOUT = 0.04, 3
_WAYS_TO_PAY = {"at the timeout": 7, "at any time": 1, "never": 1, "surely": 1}


class Load(NamedTuple):
    # Each of the two busy flows has so many senders, with so many keys each.
    senders: int
    keys_each: int
    # The other flows with keys have so many.
    few_keys: int
    shoppers: int
    # The times between requests are multiplied by this.
    slower: int

    @property
    def shares(self):
        """For each sender a flow, keys that no other sends, and a longest time between requests."""
        return [
            *(
                (flow, range(sender * self.keys_each, (sender + 1) * self.keys_each), 0.04)
                for flow in ("orders", "invoices")
                for sender in range(self.senders)
            ),
            *((flow, range(self.few_keys), 0.08) for flow in (*_JOURNALLED, *COUNTING)),
            *((flow, _SLOW_KEYS, 0.3) for flow in _JOURNALLED),
            ("orders", [HELD], 0.2),
            ("ledger", [None], 0.2),
            ("calls", [None], 0.2),
        ]

    @property
    def moving_keys(self):
        sent = {(flow, key) for flow, keys, _ in self.shares for key in keys}
        sent |= {("carts", key) for key in range(self.few_keys)}
        return {(flow, key) for flow, key in sent if key not in (HELD, *_SLOW_KEYS)}


FULL = Load(senders=8, keys_each=12, few_keys=4, shoppers=12, slower=1)
# Senders do not slow down for a busy machine, so this one leaves it room.
LIGHT = Load(senders=2, keys_each=2, few_keys=2, shoppers=len(_WAYS_TO_PAY), slower=6)


def _body(key, dice, is_first):
    """A sender's first trigger is slow and fails, so that even a short trial has both."""
    seconds = 0.3 if is_first or dice.random() < 0.02 else dice.uniform(0, 0.02)
    failures = 1 if is_first else dice.choices((0, 1, 3), (96, 3, 1))[0]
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

    def __init__(self, addresses, dice, answers):
        self.dice, self._addresses, self._answers, self._gateway = dice, addresses, answers, None
        self.is_new = True

    def post(self, path, body):
        """Gives the reply to a 200, or None."""
        self._gateway = gateway = self._gateway or http.client.HTTPConnection(
            *self.dice.choice(self._addresses), _TIMEOUT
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
    def __init__(self, addresses, seed, load):
        self._load = load
        self.accepted, self.waits, self.answers = [], [], Counter()
        self._addresses, self._seed, self._done = addresses, seed, threading.Event()

    @contextlib.contextmanager
    def running(self):
        jobs = [(self._send, *share) for share in self._load.shares]
        jobs += [(self._shop, number) for number in range(self._load.shoppers)]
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
        with contextlib.closing(_Line(self._addresses, dice, self.answers)) as line:
            job(line, *arguments)

    def _trigger(self, line, flow, key, **more):
        """Gives the trigger's id if it was accepted."""
        path = "/api/flow/v1?id=calls" if flow == "calls" else f"/hooks/{flow}"
        if reply := line.post(path, _body(key, line.dice, line.is_new) | more):
            line.is_new = False
            self.accepted.append(accepted := Accepted(flow, reply[_id_field(flow)], key))
            return accepted.id
        return None

    def _send(self, line, flow, keys, pause):
        # A key comes up to three times in a row, so that its triggers wait for each other.
        most = 1 if keys is _SLOW_KEYS else 3
        turns = (key for key in itertools.cycle(keys) for _ in range(line.dice.randint(1, most)))
        while not self._done.wait(line.dice.uniform(0, pause * self._load.slower)):
            self._trigger(line, flow, next(turns))

    def _shop(self, line, shopper):
        """Sends carts that wait for a payment, and pays most of them just as they time out."""
        dice, orders = line.dice, (f"{shopper}-{number}" for number in itertools.count())
        ways = list(_WAYS_TO_PAY)
        while not self._done.is_set():
            order, soon = next(orders), time.time() + dice.uniform(0.2, 0.9)
            (way,) = dice.choices(ways, _WAYS_TO_PAY.values())
            if line.is_new:
                way = ways[shopper % len(ways)]
            # If the payment does not wake such a cart, it is still paused when the trial ends.
            timeout = round(soon + 3600 * (way == "surely"), 3)
            written = datetime.fromtimestamp(timeout, UTC).isoformat()
            key, deliveries = shopper % self._load.few_keys, []
            if trigger_id := self._trigger(line, "carts", key, order=order, timeout=written):
                self.waits.append(Wait(trigger_id, timeout, deliveries))
            if way == "at the timeout":
                # Storing it takes a moment, so the closest races begin a little early.
                _pay(line, order, soon + RACE_SECONDS * dice.uniform(-1, 0.2), deliveries)
            elif way != "never":
                for _ in range(2):
                    _pay(line, order, dice.uniform(time.time(), soon + 0.2), deliveries)
            while way == "surely" and not any(one.accepted for one in deliveries):
                assert time.time() < soon + 300, "no gateway takes a payment"
                _pay(line, order, 0, deliveries)


def _id_field(flow):
    return "runId" if flow == "calls" else "triggerId"


def _pay(line, order, when, deliveries):
    time.sleep(max(0, when - time.time()))
    name, sent = f"{order} #{len(deliveries) + 1}", time.time()
    reply = line.post("/hooks/payments", {"order": order, "name": name})
    deliveries.append(Delivery(name, sent, reply and time.time()))
