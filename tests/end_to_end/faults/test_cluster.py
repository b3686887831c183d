"""Two of each service on three broker nodes."""

import asyncio
import contextlib
import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import nats
import pytest

from tests.harness.brokers import Cluster
from tests.harness.contexts import received
from tests.harness.site import Site
from tests.harness.stack import flow
from tests.harness.waiting import until
from tidegate.model import subjects
from tidegate.store import streams
from tidegate.store.errors import Duplicate
from tidegate.store.log import Log, unique


@contextlib.contextmanager
def sending(site):
    """One delivery after another, to whichever gateway takes it. Gives the accepted ids."""
    accepted, done = [], threading.Event()

    def send():
        for gateway in itertools.cycle(site.gateways):
            with contextlib.suppress(httpx.TransportError):
                reply = gateway.http.post("/hooks/orders", json={})
                assert reply.status_code in (200, 503), reply.text
                if reply.is_success:
                    accepted.append(reply.json()["triggerId"])
            if done.wait(0.02):
                return

    with ThreadPoolExecutor() as pool:
        sender = pool.submit(send)
        try:
            yield accepted
        finally:
            done.set()
        sender.result()


def assert_ran_in_order(site, accepted):
    until(lambda: site.stack.journal("commit", id=accepted[-1]), 60)
    first_ends = dict.fromkeys(entry["id"] for entry in site.stack.journal("commit"))
    assert [one for one in first_ends if one in set(accepted)] == accepted
    for gateway in site.gateways:
        assert {gateway.settled(one)["status"] for one in accepted[::-10]} == {"SUCCESS"}


@pytest.fixture(scope="module")
def site(module_project, tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield Site(module_project(flow("orders")), cluster)


def more_arrive(accepted):
    count = len(accepted)
    until(lambda: len(accepted) > count + 20, 60)


def test_the_log_has_three_copies_by_default(site):
    for name in (streams.DEFINITIONS, streams.TRIGGERS, streams.RUNS):
        assert site.cluster.stream(name).config.num_replicas == 3


async def test_simultaneous_repeats_are_duplicates_while_the_first_is_replicated(site):
    async with await nats.connect(site.cluster.url.split(",")) as client:
        await (log := Log("test")).attach(client)
        event = log.encode(received("repeated"))
        stores = (log.store(subjects.webhook_queue("none"), event, unique("key")) for _ in range(5))
        results = await asyncio.gather(*stores, return_exceptions=True)
    assert Counter(map(type, results)) == {int: 1, Duplicate: 4}


@pytest.mark.parametrize(
    ("stream", "fault", "cure"),
    [(streams.TRIGGERS, "kill", "start"), (streams.RUNS, "freeze", "thaw")],
)
def test_work_goes_on_without_a_leader_node(site, stream, fault, cure):
    with sending(site) as accepted:
        more_arrive(accepted)
        leader = site.cluster.leader(stream)
        getattr(leader, fault)()
        try:
            more_arrive(accepted)
            latest = accepted[-1]
            until(lambda: site.stack.journal("commit", id=latest), 60)
        finally:
            getattr(leader, cure)()
        more_arrive(accepted)
    assert_ran_in_order(site, accepted)
    assert [key for key, process in site.processes.items() if process.poll() is not None] == []


def test_a_rolling_restart_drops_nothing(site):
    with sending(site) as accepted:
        for (name, copy), process in list(site.processes.items()):
            process.terminate()
            assert process.wait(30) == 0
            site.start(name, copy)
            until(site.gateways[copy].ready, 60)
            more_arrive(accepted)
    assert_ran_in_order(site, accepted)
