"""What a service makes of its broker and of its signals."""

import asyncio
import contextlib
import re

import nats
import pytest
from structlog.testing import capture_logs

from tests.harness.brokers import LocalBroker
from tests.harness.waiting import free_port
from tidegate.basics.errors import CannotStart
from tidegate.model import subjects
from tidegate.service import broker as brokers
from tidegate.service.life_cycle import Service
from tidegate.service.settings import Settings
from tidegate.store import signals
from tidegate.store.errors import Unavailable
from tidegate.store.signals import Wake


class WithoutJetStream(LocalBroker):
    """A node describes itself in the same way while it starts."""

    def start(self):
        self.config.write_text(re.sub(r"jetstream \{[^}]*\}", "", self.config.read_text()))
        super().start()


def in_a_cluster():
    address = f"127.0.0.1:{free_port()}"
    routes = f'listen: "{address}", routes: ["nats://{address}"]'
    return f"server_name: n\ncluster {{ name: c, {routes} }}"


async def check(tmp_path, *nodes):
    monitors = ",".join(node.monitor for node in nodes)
    settings = Settings(nodes[0].url, tmp_path, tmp_path, nats_monitor=monitors)
    async with await nats.connect(settings.nats) as client:
        return await brokers.check_nodes(client, settings), brokers.server_id(client)


@pytest.fixture
def starting(tmp_path):
    with contextlib.closing(WithoutJetStream(tmp_path / "node", more=in_a_cluster())) as node:
        yield node


async def test_a_cluster_whose_nodes_are_all_starting_is_an_outage(tmp_path, starting):
    with pytest.raises(Unavailable, match="JetStream running"):
        await check(tmp_path, starting)


async def test_a_node_that_is_starting_is_neither_refused_nor_checked(tmp_path, starting, broker):
    checked, starting_id = await check(tmp_path, starting, broker)
    assert len(checked) == 1 and starting_id not in checked


async def test_a_single_server_without_jetstream_is_refused(tmp_path):
    with (
        contextlib.closing(WithoutJetStream(tmp_path / "alone")) as alone,
        pytest.raises(CannotStart, match="without JetStream"),
    ):
        await check(tmp_path, alone)


async def test_a_signal_whose_handler_fails_is_logged_and_the_next_is_heard(tmp_path, broker):
    service = Service("test", Settings(broker.url, tmp_path, tmp_path, nats_monitor=broker.monitor))
    heard = asyncio.Queue()

    def handle(wake):
        heard.put_nowait(1 / len(wake.queues))

    service.on_signal(subjects.WAKE, Wake, handle)
    await service.app.start()
    try:
        with capture_logs() as lines:
            for queues in ([], ["a"]):
                await signals.send(service.log, subjects.WAKE, Wake(queues))
            assert await asyncio.wait_for(heard.get(), 30) == 1
    finally:
        await service.cancel_jobs()
        await service.app.stop()
    assert ("signal_failed", subjects.WAKE) in [(one["event"], one.get("subject")) for one in lines]


@pytest.mark.parametrize("scheme", ["nats://", ""])
async def test_the_password_to_hide_is_found_in_each_address_that_connects(broker, scheme):
    url = scheme + broker.url.removeprefix("nats://")
    async with await nats.connect(brokers.servers(url)):
        assert brokers.passwords(url) == {"broker-password"}
