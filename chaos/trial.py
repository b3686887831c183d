"""One trial: load and faults on a cluster, then the evidence."""

import contextlib
import json
import random
import shutil
import time
from collections import Counter
from functools import partial
from pathlib import Path

from chaos import breaks, faults
from chaos.checker import Cycle, Evidence
from chaos.senders import KEYS, Senders
from tests.harness.brokers import Cluster, stored_events
from tests.harness.site import Site
from tests.harness.stack import Stack, flow, url_flow
from tests.harness.waiting import until

SECRET = "value-of-the-chaos-secret"
_STEPS = '[{ python = "steps:note" }]'
_SECRETS = 'secrets = ["secret"]'
_PROJECT = (
    '[variables]\nsecret = { type = "secret", env = "CHAOS_SECRET" }\n'
    + flow("orders", steps=_STEPS, webhook='key = "json:key"\nlanes = 4')
    + url_flow("calls", _SECRETS, steps=_STEPS, trigger='when_busy = "queue"')
    + f'[flows.ticks]\nschedule = {{ every = "1s" }}\nsteps = {_STEPS}\n{_SECRETS}\n'
)
_LINES = KEYS + 2
# Longer than a runner's lease, so that another one takes over.
_LONG_SECONDS = 14
_GIVE_UP_SECONDS = 60


class _Journal:
    def __init__(self, path):
        path.touch()
        self.cycles, self._path, self._read = [], path, 0

    def catch_up(self):
        with self._path.open("rb") as file:
            file.seek(self._read)
            whole = file.read().rpartition(b"\n")[0]
        self._read += len(whole) + bool(whole)
        fresh = [Cycle(*json.loads(line)) for line in whole.splitlines()]
        self.cycles += fresh
        return fresh

    def until_all_work(self):
        """The seconds until each key, the URL trigger and the schedule have run again."""
        began, seen = time.time(), set()
        while len(seen) < _LINES and time.time() - began < _GIVE_UP_SECONDS:
            time.sleep(0.05)
            seen |= {(cycle.flow, cycle.key) for cycle in self.catch_up() if cycle.began > began}
        return time.time() - began


def _statuses(gateway):
    found, cursor = {}, ""
    while cursor is not None:
        reply = gateway.admin("GET", "triggers", params={"limit": 1000, "cursor": cursor})
        if reply.status_code == 503:
            return None
        page = reply.raise_for_status().json()
        found |= {trigger["id"]: trigger["status"] for trigger in page["items"]}
        cursor = page["next"]
    return found


def _let_drain(site):
    """What is left after that is for the checker to find."""
    for _ in range(_GIVE_UP_SECONDS):
        time.sleep(1)
        flows = site.stack.get("flows")["items"]
        if not any(flow["waiting"] or flow["counts"]["RUNNING"] for flow in flows):
            return


def _evidence(site, folder, accepted, journal, recoveries):
    assert site.stack.admin("DELETE", "flows/ticks/schedule").is_success
    _let_drain(site)
    journal.catch_up()
    statuses = [until(lambda g=g: _statuses(g), 120) for g in site.gateways]
    shutil.rmtree(site.stack.folder / "data0" / "projection")
    time.sleep(2)
    # An id is unknown only once the whole log is projected.
    until(lambda: site.stack.admin("GET", "triggers/none").status_code == 404, 300)
    _let_drain(site)
    statuses.append(until(lambda: _statuses(site.stack), 120))
    outcomes = Counter(
        outcome["id"]
        for event in stored_events(site.cluster.nodes[0].url, faults.RUNS)
        # RunFinished repeats for subscribers what the run has reported already.
        for outcome in event["data"].get("triggers", [])[event["data"].get("reported", 0) :]
        if outcome["status"] != "QUEUED"
    )
    return Evidence(accepted, journal.cycles, statuses, outcomes, recoveries, leaks(folder))


def leaks(folder):
    """Looks through the brokers' stores, the projections and the process logs."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if SECRET.encode() in _content(path)]


def _content(path):
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def run(folder, seed, fault_count, triggers, say=print, broken_by=None):
    """Every kind of fault comes once before the dice choose."""
    dice, recoveries = random.Random(seed), []
    plan = [*faults.ALL, *dice.choices(faults.ALL, faults.WEIGHTS, k=fault_count)][:fault_count]
    with (
        contextlib.closing(Cluster(folder / "cluster")) as cluster,
        contextlib.closing(Stack(folder / "project", _PROJECT, {"CHAOS_SECRET": SECRET})) as stack,
    ):
        shutil.copy(Path(__file__).with_name("steps.py"), stack.folder)
        if broken_by:
            stack.start = partial(stack.start, command=breaks.command(broken_by))
        journal, site = _Journal(stack.folder / "cycles"), Site(stack, cluster)
        senders = Senders([gateway.port for gateway in site.gateways], seed)
        with senders.running():
            assert journal.until_all_work() < _GIVE_UP_SECONDS, stack.output()
            for number, fault in enumerate(plan, 1):
                seconds = _LONG_SECONDS if dice.random() < 0.04 else dice.uniform(0.1, 2)
                with fault(site, dice) as target:
                    time.sleep(seconds)
                label = f"{fault.__name__} ({target}) for {seconds:.1f} s"
                recoveries.append((label, journal.until_all_work()))
                site.restart_the_dead()
                say(f"{number}. {label}; all at work after {recoveries[-1][1]:.1f} s")
            until(lambda: len(senders.accepted) >= triggers, 3600)
        say(f"Answers: {dict(senders.answers)}")
        return _evidence(site, folder, senders.accepted, journal, recoveries)
