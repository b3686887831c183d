"""One trial: load and faults on a cluster, then the evidence."""

import contextlib
import random
import shutil
import time
from collections import defaultdict, deque
from datetime import datetime
from itertools import chain
from math import inf
from pathlib import Path

from chaos import breaks, faults, project
from chaos.evidence import Count, Effect, Evidence, Tick
from chaos.ground import Ground
from chaos.notes import GIVE_UP_SECONDS, Notes
from chaos.rounds import Rounds
from chaos.senders import FULL, Senders
from tests.harness.brokers import Cluster, stored_events
from tests.harness.receiver import receiver
from tests.harness.site import Site
from tests.harness.stack import TIDEGATE, Stack
from tests.harness.waiting import until

SECRET = "value-of-the-chaos-secret"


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
    while least != 0 and time.monotonic() - since < GIVE_UP_SECONDS:
        time.sleep(1)
        left, flows = notes.unheard(), site.stack.get("flows")["items"]
        left += sum(flow["waiting"] + flow["paused"] + flow["counts"]["RUNNING"] for flow in flows)
        if least is None or left < least:
            least, since = left, time.monotonic()


def _events(cluster, stream, keep):
    """A node may not know yet of a consumer that another has just made, so this tries again."""
    return faults.patiently(lambda: stored_events(cluster.url, stream, keep=keep))


def _outcomes_in(event):
    # RunFinished repeats for subscribers what the run has reported already.
    outcomes = event["data"].get("triggers", [])[event["data"].get("reported", 0) :]
    when = _time(event)
    return [(o["id"], o["status"], o.get("pause", {}).get("step"), when) for o in outcomes]


def _unless_a_delivery(event):
    event["data"].pop("body", None)
    return None if event["type"] == "TriggerReceived" else event


def _stored(site):
    """When the log stored each outcome, pause and tick, and the topic's events."""
    outcomes, paused, woken = defaultdict(list), defaultdict(list), defaultdict(list)
    for trigger_id, status, pause, when in chain(*_events(site.cluster, faults.RUNS, _outcomes_in)):
        if status == "SCHEDULED":
            paused[trigger_id, pause].append(when)
        elif status != "QUEUED":
            outcomes[trigger_id].append(when)
    published, ticks = [], []
    for event in _events(site.cluster, faults.TRIGGERS, _unless_a_delivery):
        data = event["data"]
        if event["type"] == "TriggerWoken":
            woken[data["triggerId"], data["past"]["pause"]].append(_time(event))
        elif event["type"] in ("RunDue", "TickSkipped"):
            instant = datetime.fromisoformat(data["dueAt"]).timestamp()
            ticks.append(Tick(instant, data.get("ticks", 1), _time(event)))
        elif event["natsSubject"] == "tidegate.topics.counted":
            published.append(Count(event["id"], **data))
    times = {"outcomes": dict(outcomes), "paused": dict(paused), "woken": dict(woken)}
    return times | {"published": published, "ticks": ticks}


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


def run(
    folder,
    seed,
    fault_count,
    triggers,
    say=print,
    broken_by=None,
    load=FULL,
    isolated=False,
    minutes=inf,
):
    """With None as the count, each kind of fault comes once."""
    posts, steady_began = [], time.time() - time.monotonic()
    env = {"CHAOS_SECRET": SECRET, "CHAOS_STEADY_BEGAN": str(steady_began)}

    def note_post(request):
        posts.append(Effect(request.body.decode(), "post", now := time.time(), now))
        return 200, {}, b""

    with contextlib.ExitStack() as ending:

        def closing(thing):
            return ending.enter_context(contextlib.closing(thing))

        ground = closing(Ground(folder, isolated=isolated))
        for disk in ("project/data0", "project/data1", *(f"cluster/n{n}/store" for n in range(3))):
            ground.add_disk(folder / disk)
        partner = ending.enter_context(receiver(note_post, address=ground.address))
        # The posts are noted above, and half a million whole requests would fill the memory.
        partner.requests = deque(maxlen=1)
        cluster = closing(Cluster(folder / "cluster", hosts=ground.nodes))
        toml = project.toml(partner.url)
        stack = closing(Stack(folder / "project", toml, env, ground.machines[0].address))
        shutil.copy(Path(__file__).with_name("steps.py"), stack.folder)
        notes = Notes(stack.folder / "notes", load)
        site = Site(
            stack, cluster, ground.clocked, breaks.command(broken_by) if broken_by else TIDEGATE
        )
        window = project.DEDUPE_SECONDS
        until(lambda: cluster.stream(faults.TRIGGERS).config.duplicate_window == window)
        senders = Senders([(one.address, one.port) for one in site.gateways], seed, load)
        rounds = Rounds(site, ground, notes, random.Random(seed), say)
        with senders.running():
            assert not notes.until_all_work(), stack.output()
            rounds.run(fault_count, end := time.time() + 60 * minutes)
            say(f"Accepted so far: {len(senders.accepted)}")
            until(lambda: len(senders.accepted) >= triggers or time.time() > end, 7200)
        say(f"Answers: {dict(senders.answers)}")
        return _evidence(site, folder, senders, notes, posts, rounds.suffered)
