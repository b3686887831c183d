"""What a service makes of its broker and of its signals."""

import contextlib
import re

import nats
import pytest

from tests.harness.brokers import LocalBroker
from tests.harness.waiting import free_port
from tidegate.basics.errors import CannotStart
from tidegate.service import broker as brokers
from tidegate.service.settings import Settings
from tidegate.store.errors import Unavailable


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
