"""The faults. Each is a block: the fault lasts while it is open, and is cured when it ends."""

import asyncio
import contextlib
import json
import signal
import urllib.request
from dataclasses import replace

import nats
import nats.errors

from tests.harness.waiting import until

TRIGGERS, RUNS = "TIDEGATE_TRIGGERS", "TIDEGATE_RUNS"


def patiently(ask):
    """A cluster that has just lost a node takes some seconds to answer again."""

    def attempt():
        with contextlib.suppress(nats.errors.Error, TimeoutError, TypeError):
            return ask()

    return until(attempt, 60)


@contextlib.contextmanager
def kill_service(site, dice):
    name, copy = dice.choice(sorted(site.processes))
    site.processes[name, copy].kill()
    site.processes[name, copy].wait()
    yield f"{name} {copy}"
    site.start(name, copy)


@contextlib.contextmanager
def freeze_service(site, dice):
    name, copy = dice.choice(sorted(site.processes))
    site.processes[name, copy].send_signal(signal.SIGSTOP)
    yield f"{name} {copy}"
    site.processes[name, copy].send_signal(signal.SIGCONT)


def _node(site, dice):
    """Mostly a leader."""
    stream, other = dice.choice([TRIGGERS, RUNS, None]), dice.choice(site.cluster.nodes)
    node = patiently(lambda: site.cluster.leader(stream)) if stream else other
    return node, f"the leader of {stream}" if stream else "any node"


@contextlib.contextmanager
def kill_node(site, dice):
    node, label = _node(site, dice)
    node.kill()
    yield label
    node.start()
    _until_healthy(node)


@contextlib.contextmanager
def freeze_node(site, dice):
    node, label = _node(site, dice)
    node.freeze()
    yield label
    node.thaw()
    _until_healthy(node)


def _until_healthy(node):
    """Until then, losing another node would leave no majority."""

    def healthy():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), direct.open(f"{node.monitor}/healthz", timeout=2) as ok:
            return json.load(ok)["status"] == "ok"

    until(healthy, 120)


@contextlib.contextmanager
def cut_connections(site, dice):
    yield f"{site.cluster.kick_clients(dice.choice(site.cluster.nodes))} of one node"


@contextlib.contextmanager
def fill_store(site, _dice):
    async def cap(size):
        async with await nats.connect(site.cluster.url.split(",")) as client:
            info = await client.jetstream().stream_info(TRIGGERS)
            # With room for what is on its way: a cap below the size would delete events.
            limit = size or info.state.bytes + 500_000
            await client.jetstream().update_stream(replace(info.config, max_bytes=limit))
            return info.config.max_bytes

    before = patiently(lambda: site.cluster.stream(TRIGGERS).config.max_bytes)
    patiently(lambda: asyncio.run(cap(None)))
    yield "the triggers"
    patiently(lambda: asyncio.run(cap(before)))


def cuts_cycles(fault, target):
    """Losing the broker can cost a runner its lanes. Losing another service cannot."""
    if fault in (kill_service, freeze_service):
        return target.startswith("runner")
    return fault is not fill_store


ALL = (kill_service, freeze_service, kill_node, freeze_node, cut_connections, fill_store)
# Services are the project's own code, so they get the most.
WEIGHTS = (6, 4, 1, 1, 2, 1)
