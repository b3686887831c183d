"""The faults. Each chooses its target, and gives a block that it lasts for."""

import asyncio
import contextlib
import json
import shutil
import signal
import urllib.request
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import nats
import nats.errors

from tests.harness.waiting import until

TRIGGERS, RUNS = "TIDEGATE_TRIGGERS", "TIDEGATE_RUNS"
_DAY = 86400


class Planned(NamedTuple):
    target: str
    # Two faults overlap only if they need none of the same things.
    needs: set
    # Losing the broker can cost a runner its lanes. Losing another service cannot.
    cuts_cycles: bool
    lasting: Callable


def patiently(ask):
    """A cluster that has just lost a node takes some seconds to answer again."""

    def attempt():
        with contextlib.suppress(nats.errors.Error, OSError, TypeError):
            return ask()

    return until(attempt, 120)


@contextlib.contextmanager
def _between(harm, cure):
    harm()
    yield
    cure()


def _service(site, dice, harm, cure):
    name, copy = key = dice.choice(sorted(site.processes))
    lasting = partial(_between, lambda: harm(site.processes[key]), lambda: cure(key))
    return Planned(f"{name} {copy}", {key}, name == "runner", lasting)


def kill_service(site, _ground, dice):
    return _service(site, dice, lambda one: (one.kill(), one.wait()), lambda key: site.start(*key))


def freeze_service(site, _ground, dice):
    def thaw(key):
        site.processes[key].send_signal(signal.SIGCONT)

    return _service(site, dice, lambda one: one.send_signal(signal.SIGSTOP), thaw)


def _node(site, dice):
    """Mostly a leader."""
    stream, other = dice.choice([TRIGGERS, RUNS, None]), dice.choice(site.cluster.nodes)
    node = patiently(lambda: site.cluster.leader(stream)) if stream else other
    name = f"n{site.cluster.nodes.index(node)}"
    return node, f"{name}, which leads {stream}" if stream else name


def is_healthy(node):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"{node.monitor}/healthz", timeout=2) as ok:
        return json.load(ok)["status"] == "ok"


def kill_node(site, _ground, dice):
    node, label = _node(site, dice)
    return Planned(label, {node}, True, partial(_between, node.kill, node.start))


def freeze_node(site, _ground, dice):
    node, label = _node(site, dice)
    return Planned(label, {node}, True, partial(_between, node.freeze, node.thaw))


def empty_node(site, _ground, dice):
    """Its votes are gone with its files, so the other two must stay whole meanwhile."""
    node, label = _node(site, dice)

    def lose_the_disk():
        node.kill()
        shutil.rmtree(node.store / "jetstream")

    lasting = partial(_between, lose_the_disk, node.start)
    return Planned(label, set(site.cluster.nodes), True, lasting)


def cut_connections(site, _ground, dice):
    node, label = _node(site, dice)
    kick = partial(patiently, lambda: [site.cluster.kick_clients(node)])
    return Planned(label, {node}, True, partial(_between, kick, lambda: None))


def fill_store(site, _ground, _dice):
    async def cap(size):
        async with await nats.connect(site.cluster.url.split(",")) as client:
            info = await client.jetstream().stream_info(TRIGGERS)
            # With room for what is on its way: a cap below the size would delete events.
            limit = size or info.state.bytes + 2_000_000
            await client.jetstream().update_stream(replace(info.config, max_bytes=limit))
            return info.config.max_bytes

    def set_cap(size):
        patiently(lambda: asyncio.run(cap(size)))

    before = patiently(lambda: site.cluster.stream(TRIGGERS).config.max_bytes)
    lasting = partial(_between, partial(set_cap, None), partial(set_cap, before))
    # An election could apply the cap late, and so below the size.
    return Planned("the triggers", set(site.cluster.nodes), False, lasting)


def step_clock(_site, ground, dice):
    copy, seconds = dice.choice((0, 1)), dice.choice((90, -90, _DAY, -_DAY, 400 * _DAY))
    move = partial(ground.set_clock, copy)
    lasting = partial(_between, partial(move, seconds), partial(move, 0))
    return Planned(f"machine {copy} by {seconds:+} s", {("clock", copy)}, False, lasting)


def _partition(ground, dice, label, needs, host, others):
    outwards, inwards = [(host, one) for one in others], [(one, host) for one in others]
    ways = {"both ways": outwards + inwards, "outwards": outwards, "inwards": inwards}
    way = dice.choice(["both ways", *ways])
    return Planned(f"{label}, {way}", needs, True, partial(ground.network.dropping, ways[way]))


def cut_node_from_peers(site, ground, dice):
    node, label = _node(site, dice)
    peers = [host for host in ground.nodes if host != node.host]
    return _partition(
        ground, dice, label, {node}, node.host, dice.sample(peers, dice.choice((1, 2, 2)))
    )


def cut_node_from_all(site, ground, dice):
    node, label = _node(site, dice)
    others = [host for host in (*ground.nodes, *ground.machines) if host != node.host]
    return _partition(ground, dice, label, {node}, node.host, others)


def cut_machine(_site, ground, dice):
    copy, nodes = dice.choice((0, 1)), dice.sample(ground.nodes, dice.choice((1, 3, 3)))
    label = f"machine {copy} from {len(nodes)} nodes"
    return _partition(ground, dice, label, {("network", copy)}, ground.machines[copy], nodes)


def fill_node_disk(site, ground, dice):
    node, label = _node(site, dice)

    @contextlib.contextmanager
    def lasting():
        with ground.full(node.store):
            yield
        # The docs have the broker's supervisor do this.
        if not is_healthy(node):
            node.kill()
            node.start()

    return Planned(label, {node, "a node's disk"}, True, lasting)


def fill_data_disk(site, ground, dice):
    name = f"data{dice.choice((0, 1))}"
    return Planned(name, {name}, True, partial(ground.full, site.stack.folder / name))


# These are the weights. Services are the project's own code, so they get the most.
_ANYWHERE = {
    kill_service: 26,
    freeze_service: 20,
    kill_node: 4,
    freeze_node: 5,
    empty_node: 1,
    cut_connections: 7,
    fill_store: 3,
}
_IN_NAMESPACES = {
    cut_node_from_peers: 6,
    cut_node_from_all: 3,
    cut_machine: 8,
    fill_node_disk: 2,
    fill_data_disk: 6,
}


def possible(ground):
    """Gives each kind of fault that this ground allows, with its weight."""
    clocks = {step_clock: 9} if ground.has_clocks else {}
    return _ANYWHERE | clocks | (_IN_NAMESPACES if ground.network else {})
