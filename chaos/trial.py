"""One trial: load and faults on a cluster, then the evidence."""

import contextlib
import json
import random
import shutil
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from chaos import breaks, faults, project
from chaos.checker import UNRECORDED_SECONDS
from chaos.evidence import COUNTING, Count, Cycle, Effect, Evidence, Fault, Result
from chaos.senders import FULL, Senders
from tests.harness.brokers import Cluster, stored_events
from tests.harness.receiver import receiver
from tests.harness.site import Site
from tests.harness.stack import Stack
from tests.harness.waiting import until

SECRET = "value-of-the-chaos-secret"
# Longer than a runner's lease, so that another one takes over.
_LONG_SECONDS = 14
_GIVE_UP_SECONDS = 60


class _Notes:
    """What the steps have written down."""

    def __init__(self, path, load):
        path.touch()
        self.cycles, self.effects, self.results, self.heard = {}, {}, [], []
        self._path, self._read, self._load = path, 0, load

    def catch_up(self):
        with self._path.open("rb") as file:
            file.seek(self._read)
            whole = file.read().rpartition(b"\n")[0]
        self._read += len(whole) + bool(whole)
        fresh = {Cycle: [], Effect: [], Result: [], Count: []}
        kinds = {kind.__name__: kind for kind in fresh}
        for name, *fields in map(json.loads, whole.splitlines()):
            fresh[kinds[name]].append(kinds[name](*fields))
        # The note of an end replaces that of the start.
        self.cycles |= {(cycle.id, cycle.began): cycle for cycle in fresh[Cycle]}
        self.effects |= {effect[:3]: effect for effect in fresh[Effect]}
        self.results += fresh[Result]
        self.heard += fresh[Count]
        return fresh[Cycle]

    @property
    def counted(self):
        return [cycle for cycle in self.cycles.values() if cycle.flow in COUNTING]

    def unheard(self):
        """Counts the events that are on their way, which no flow's backlog shows."""
        self.catch_up()
        return len({cycle.id for cycle in self.counted} - {count.cause for count in self.heard})

    def until_all_work(self):
        """Waits until every key but the held one has run again, and gives those that have not."""
        began, idle = time.time(), self._load.moving_keys | {("ticks", None)}
        while idle and time.time() - began < _GIVE_UP_SECONDS:
            time.sleep(0.05)
            idle -= {(cycle.flow, cycle.key) for cycle in self.catch_up() if cycle.began > began}
        return idle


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


def _let_drain(site, notes):
    """Waits while the backlog shrinks. What is left after that is for the checker to find."""
    least, since = None, time.monotonic()
    while least != 0 and time.monotonic() - since < _GIVE_UP_SECONDS:
        time.sleep(1)
        left, flows = notes.unheard(), site.stack.get("flows")["items"]
        left += sum(flow["waiting"] + flow["paused"] + flow["counts"]["RUNNING"] for flow in flows)
        if least is None or left < least:
            least, since = left, time.monotonic()


def _events(cluster, stream):
    """A node may not know yet of a consumer that another has just made, so this tries again."""
    return faults.patiently(lambda: stored_events(cluster.url, stream))


def _stored(site):
    """When the log stored each outcome and each pause's start and end, and the topic's events."""
    outcomes, paused, woken = defaultdict(list), defaultdict(list), defaultdict(list)
    for event in _events(site.cluster, faults.RUNS):
        # RunFinished repeats for subscribers what the run has reported already.
        for outcome in event["data"].get("triggers", [])[event["data"].get("reported", 0) :]:
            if outcome["status"] == "SCHEDULED":
                paused[outcome["id"], outcome["pause"]["step"]].append(_time(event))
            elif outcome["status"] != "QUEUED":
                outcomes[outcome["id"]].append(_time(event))
    published = []
    for event in _events(site.cluster, faults.TRIGGERS):
        data = event["data"]
        if event["type"] == "TriggerWoken":
            woken[data["triggerId"], data["past"]["pause"]].append(_time(event))
        elif event["natsSubject"] == "tidegate.topics.counted":
            published.append(Count(event["id"], **data))
    times = {"outcomes": dict(outcomes), "paused": dict(paused), "woken": dict(woken)}
    return times | {"published": published}


def _time(event):
    return event["storedAt"].timestamp()


def _evidence(site, folder, senders, notes, posts, suffered):
    (site.stack.folder / "released").touch()
    site.stack.post("flows/orders/activate")
    assert site.stack.admin("DELETE", "flows/ticks/schedule").is_success
    _let_drain(site, notes)
    statuses = [until(lambda g=g: _statuses(g), 120) for g in site.gateways]
    shutil.rmtree(site.stack.folder / "data0" / "projection")
    time.sleep(2)
    # An id is unknown only once the whole log is projected.
    until(lambda: site.stack.admin("GET", "triggers/none").status_code == 404, 300)
    _let_drain(site, notes)
    statuses.append(until(lambda: _statuses(site.stack), 120))
    notes.catch_up()
    return Evidence(
        accepted=senders.accepted,
        cycles=list(notes.cycles.values()),
        statuses=statuses,
        faults=suffered,
        leaks=leaks(folder),
        effects=[*notes.effects.values(), *posts],
        waits=senders.waits,
        results=notes.results,
        heard=notes.heard,
        states={
            (flow, key): site.stack.get(f"flows/{flow}/state", key=key)
            for flow, key in {(cycle.flow, cycle.key) for cycle in notes.counted}
        },
        **_stored(site),
    )


def leaks(folder):
    """Looks through the brokers' stores, the projections and the process logs."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if SECRET.encode() in _content(path)]


def _content(path):
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _suffer(fault, site, notes, dice):
    # With no calm between faults, one of them would explain any repeat.
    time.sleep(2 * UNRECORDED_SECONDS)
    seconds = _LONG_SECONDS if dice.random() < 0.04 else dice.uniform(0.1, 2)
    began = time.time()
    with fault(site, dice) as target:
        time.sleep(seconds)
    cured = time.time()
    notes.until_all_work()
    label = f"{fault.__name__} ({target}) for {seconds:.1f} s"
    return Fault(label, faults.cuts_cycles(fault, target), began, cured, time.time())


def run(folder, seed, fault_count, triggers, say=print, broken_by=None, load=FULL):
    """Every kind of fault comes once before the dice choose."""
    dice, suffered = random.Random(seed), []
    plan = [*faults.ALL, *dice.choices(faults.ALL, faults.WEIGHTS, k=fault_count)][:fault_count]
    posts, env = [], {"CHAOS_SECRET": SECRET}

    def note_post(request):
        posts.append(Effect(request.body.decode(), "post", now := time.time(), now))
        return 200, {}, b""

    with (
        receiver(note_post) as partner,
        contextlib.closing(Cluster(folder / "cluster")) as cluster,
        contextlib.closing(Stack(folder / "project", project.toml(partner.url), env)) as stack,
    ):
        shutil.copy(Path(__file__).with_name("steps.py"), stack.folder)
        if broken_by:
            stack.start = partial(stack.start, command=breaks.command(broken_by))
        notes, site = _Notes(stack.folder / "notes", load), Site(stack, cluster)
        window = project.DEDUPE_SECONDS
        until(lambda: cluster.stream(faults.TRIGGERS).config.duplicate_window == window)
        senders = Senders([gateway.port for gateway in site.gateways], seed, load)
        with senders.running():
            assert not notes.until_all_work(), stack.output()
            for number, fault in enumerate(plan, 1):
                suffered.append(last := _suffer(fault, site, notes, dice))
                site.restart_the_dead()
                say(f"{number}. {last.label}; all at work after {last.recovery:.1f} s")
            until(lambda: len(senders.accepted) >= triggers, 3600)
        say(f"Answers: {dict(senders.answers)}")
        return _evidence(site, folder, senders, notes, posts, suffered)
