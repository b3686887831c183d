"""An outside broker: a local process, or a container with TIDEGATE_TEST_BROKER=docker."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess

import nats
from nats.js.api import AckPolicy, ConsumerConfig

from tests.harness import ROOT
from tests.harness.hosts import LOCAL
from tests.harness.links import Link
from tests.harness.waiting import free_port, listening, until
from tidegate_cli.up import nats_binary

IMAGE = f"nats:{nats_binary.RELEASE.removeprefix('v')}-alpine"

PASSWORD = "authorization { user: test, password: broker-password }"
ACCOUNTS = """accounts {
  TEST { jetstream: enabled, users: [{ user: test, password: broker-password }] }
  SYS { users: [{ user: system, password: broker-password }] }
}
system_account: SYS"""


def _config(folder, listen, monitor, store, synced, more=PASSWORD):
    folder.mkdir(parents=True, exist_ok=True)
    sync = "sync_interval: always" if synced else ""
    http = f'http: "{monitor}"' if monitor else ""
    (folder / "nats.conf").write_text(
        f'listen: "{listen}"\n{http}\n'
        f'jetstream {{ store_dir: "{store}", max_file_store: 1TB\n {sync} }}\n'
        f"{more}\n"
    )
    return folder / "nats.conf"


class LocalBroker:
    def __init__(self, folder, synced=True, monitored=True, more=PASSWORD, host=LOCAL):
        self.host, self.port, monitor = host, free_port(), f"{host.address}:{free_port()}"
        self.url = f"nats://test:broker-password@{host.address}:{self.port}"
        self.monitor = f"http://{monitor}"
        self.store = folder / "store"
        listen = f"{host.address}:{self.port}"
        self.config = _config(folder, listen, monitored and monitor, self.store, synced, more)
        self.start()

    def start(self):
        log = self.config.with_name("nats.log")
        command = [*self.host.prefix, nats_binary.find(), "--config", self.config, "--log", log]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        until(lambda: listening(self.port, self.host.address), 120)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    close = kill


class BrokerWithReader(LocalBroker):
    def start(self):
        users = (ROOT / "deploy/nats-reader.conf").read_text()
        passwords = 'NATS_PASSWORD: "broker-password"\nBILLING_PASSWORD: "reader-password"\n'
        self.config.write_text(
            self.config.read_text().partition("authorization")[0] + passwords + users
        )
        self.url = f"nats://tidegate:broker-password@127.0.0.1:{self.port}"
        self.reader_url = f"nats://billing:reader-password@127.0.0.1:{self.port}"
        super().start()


class Cluster:
    """Three local nodes. With `linked`, they reach each other through links that can be cut."""

    def __init__(self, folder, linked=False, hosts=3 * (LOCAL,)):
        ports = [free_port() for _ in range(3)]
        pairs = itertools.permutations(range(3), 2)
        self._links = {pair: Link(ports[pair[1]]) for pair in pairs if linked}
        addresses = [f"{host.address}:{port}" for host, port in zip(hosts, ports, strict=True)]
        self.nodes = []
        for n, address in enumerate(addresses):
            peers = [f"127.0.0.1:{link.port}" for pair, link in self._links.items() if pair[0] == n]
            routes = ", ".join(f'"nats://{peer}"' for peer in peers or addresses)
            # Nodes tell each other their addresses, which would lead around the links.
            hidden = f'advertise: "127.0.0.1:{free_port()}", ' if linked else ""
            block = f'cluster {{ name: test, {hidden}listen: "{address}", routes: [{routes}] }}'
            more = f"server_name: n{n}\n{block}\n{ACCOUNTS}"
            self.nodes.append(LocalBroker(folder / f"n{n}", more=more, host=hosts[n]))
        self.url = ",".join(node.url for node in self.nodes)
        self.monitor = ",".join(node.monitor for node in self.nodes)

    def stream(self, name):
        return on_broker(self.url, lambda js: js.stream_info(name))

    def leader(self, stream):
        return self.nodes[int(self.stream(stream).cluster.leader[1:])]

    def kick_clients(self, node):
        """Has the node close every client's connection. Gives their number."""

        async def kick():
            async with await nats.connect(node.url.replace("test:", "system:")) as client:
                reply = await client.request(
                    "$SYS.REQ.SERVER.PING.CONNZ", json.dumps(only).encode(), 10
                )
                found = json.loads(reply.data)["data"]
                for connection in found["connections"]:
                    request = json.dumps({"cid": connection["cid"]}).encode()
                    await client.request(f"$SYS.REQ.SERVER.{found['server_id']}.KICK", request, 10)
                return len(found["connections"])

        only = {"server_name": f"n{self.nodes.index(node)}", "acc": "TEST"}
        return asyncio.run(kick())

    @contextlib.contextmanager
    def cut_off(self, node):
        """From its peers, but not from its clients."""
        cut = [link for pair, link in self._links.items() if self.nodes.index(node) in pair]
        for link in cut:
            link.open.clear()
        yield
        for link in cut:
            link.open.set()

    def close(self):
        for node in self.nodes:
            node.kill()
        for link in self._links.values():
            link.close()


class DockerBroker:
    def __init__(self, folder, synced=True, monitored=True):
        from testcontainers.community.nats import NatsContainer

        config = _config(folder, "0.0.0.0:4222", monitored and "0.0.0.0:8222", "/data", synced)
        self.port, monitor = free_port(), free_port()
        self._container = NatsContainer(IMAGE).with_command("--config /etc/tidegate.conf")
        self._container.with_volume_mapping(str(config), "/etc/tidegate.conf")
        # Fixed, so that the broker is found again after a restart.
        self._container.with_bind_ports(4222, self.port).with_bind_ports(8222, monitor)
        self._docker = self._container.start().get_wrapped_container()
        self.url = f"nats://test:broker-password@127.0.0.1:{self.port}"
        self.monitor = f"http://127.0.0.1:{monitor}"

    def start(self):
        self._docker.start()
        until(lambda: listening(self.port))

    def kill(self):
        self._docker.kill()

    def freeze(self):
        self._docker.pause()

    def thaw(self):
        self._docker.unpause()

    def close(self):
        self._container.stop()


def new_broker(folder, **options):
    docker = os.environ.get("TIDEGATE_TEST_BROKER") == "docker"
    return (DockerBroker if docker else LocalBroker)(folder, **options)


def stored_events(url, stream, kind=None, keep=lambda event: event):
    """CloudEvents as any NATS client reads them, with their subject and time of storing.

    Of a long log, `keep` gives only what is needed of an event, or None.
    """

    async def read(js):
        left, events = (await js.stream_info(stream)).state.messages, []
        config = ConsumerConfig(ack_policy=AckPolicy.NONE)
        consumer = await js.pull_subscribe("", stream=stream, config=config)
        while left:
            for one in await consumer.fetch(min(left, 200), timeout=10):
                where = {"natsSubject": one.subject, "storedAt": one.metadata.timestamp}
                event, left = json.loads(one.data) | where, left - 1
                events += filter(None, [keep(event)] if kind in (None, event["type"]) else [])
        return events

    return on_broker(url, read)


def on_broker(url, act):
    """Gives what `await act(js)` gives, as any NATS client with Tidegate's rights."""

    async def connected():
        async with await nats.connect(url.split(",")) as client:
            return await act(client.jetstream())

    return asyncio.run(connected())
