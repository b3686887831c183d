"""Builds the options for connecting to a broker, and checks that the broker is safe to use."""

import asyncio
import contextlib
import json
import random
import re
import ssl
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError

from tidegate.basics.errors import CannotStart
from tidegate.basics.units import MIB
from tidegate.service.broker_version import check_version, parse_version
from tidegate.service.settings import Settings
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import TIMEOUT
from tidegate.store.troubles import RETRY_PAUSE

SERVER_SETTINGS = "$SYS.REQ.SERVER.PING.VARZ"
_NAME_IN_USE = 10058
_NO_ROOM = 10047
# A server that has just started may take clients a moment before it opens its monitoring port.
_MONITOR_TRIES, _MONITOR_PAUSE = 4, 0.5

_OPTIONS: dict[str, Any] = {
    "max_reconnect_attempts": -1,
    "reconnect_time_wait": RETRY_PAUSE,
    # Without a buffer, a publish fails while disconnected and is not stored long after its 503.
    "pending_size": 0,
    # The default takes minutes to notice a silent network.
    "ping_interval": 2,
    "max_outstanding_pings": 3,
    # Servers are then tried in turn, so that leaving a sick node never leads straight back to it.
    "dont_randomize": True,
}


def servers(url: str) -> list[str]:
    return [server.strip() for server in url.split(",")]


def options(settings: Settings) -> dict[str, Any]:
    addresses = servers(settings.nats)
    chosen = _OPTIONS | {"servers": random.sample(addresses, len(addresses))}
    if settings.nats_creds:
        chosen["user_credentials"] = str(settings.nats_creds)
    if settings.nats_ca or settings.nats_cert:
        try:
            chosen["tls"] = context = ssl.create_default_context(cafile=settings.nats_ca)
            if settings.nats_cert:
                context.load_cert_chain(settings.nats_cert)
        except ssl.SSLError as error:
            needed = "--nats-ca needs a PEM certificate, and --nats-cert one with its key"
            raise CannotStart(f"{needed}: {error}") from None
    return chosen


def replicas(client: Client, settings: Settings) -> int:
    return settings.replicas or (3 if is_cluster(client) else 1)


def is_cluster(client: Client) -> bool:
    return bool(_greeting(client).get("cluster"))


def server_id(client: Client) -> str:
    """Returns the server's id, which is new each time that the server starts."""
    return str(_greeting(client)["server_id"])


def _greeting(client: Client) -> dict[str, Any]:
    """Returns the INFO that the broker sent on connecting, for which nats-py has no accessor."""
    return dict(vars(client)["_server_info"])


def without_credentials(url: str) -> str:
    return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", server) for server in servers(url))


def passwords(url: str) -> set[str]:
    # nats-py also takes an address without a scheme, in which urlsplit would find no password.
    parts = (urlsplit(one if "://" in one else f"nats://{one}") for one in servers(url))
    return {secret for part in parts if (secret := part.password or part.username)}


def check_server(client: Client) -> None:
    check_version(parse_version(_greeting(client)["version"]))
    if client.max_payload < MIB:
        raise CannotStart("the broker's max_payload must be at least 1MB, which is its default")


async def declare(client: Client, settings: Settings, default_store: int | None) -> str:
    """Creates the streams that are missing, and returns the log's id."""
    js = client.jetstream(timeout=TIMEOUT)
    while True:
        try:
            await streams.declare(js, settings.max_store, replicas(client, settings), default_store)
            info = await js.stream_info(streams.DEFINITIONS)
            return (info.config.metadata or {})[streams.LOG_ID]
        except APIError as error:
            if error.err_code == _NO_ROOM:
                raise CannotStart(
                    "the broker has too little storage for Tidegate's streams; lower --max-store"
                ) from None
            # Another service may have created the stream just now.
            if error.err_code != _NAME_IN_USE:
                raise


async def check_nodes(client: Client, settings: Settings) -> set[str]:
    """Refuses a broker that acknowledges before it syncs, and returns the checked servers' ids."""
    nodes = await _nodes(client, settings)
    way_out = "or pass --accept-unsynced to accept that a power cut loses accepted triggers"
    if not nodes:
        raise CannotStart(
            "cannot tell whether the broker syncs before it acknowledges. Give it "
            "`sync_interval: always` and `http_port: 8222` (or name each node's monitoring address "
            f"with --nats-monitor), {way_out}"
        )
    if is_cluster(client):
        # A node has no JetStream while it starts, or once its disk has filled up.
        nodes = [node for node in nodes if node.get("jetstream", {}).get("config")]
        if not nodes:
            raise Unavailable("no node that answers has JetStream running")
    for node in nodes:
        if not (config := node.get("jetstream", {}).get("config")):
            raise CannotStart("the broker runs without JetStream; add a `jetstream` block to it")
        check_version(parse_version(node["version"]))
        if not config.get("sync_always"):
            raise CannotStart(
                "the broker acknowledges writes before they are on disk. Set `sync_interval: "
                f"always` in the `jetstream` block of each node, {way_out}"
            )
    return {node["server_id"] for node in nodes}


async def _nodes(client: Client, settings: Settings) -> list[dict[str, Any]]:
    """Returns the nodes' settings, or none if the server stayed up and still did not tell them."""
    server = server_id(client)
    for _ in range(_MONITOR_TRIES):
        if nodes := await _server_settings(client, settings):
            return nodes
        await asyncio.sleep(_MONITOR_PAUSE)
        # This raises if the server has gone. A flush() that timed out would end nats-py's reader.
        with contextlib.suppress(nats.errors.NoRespondersError):
            await client.request("$JS.API.INFO", b"", TIMEOUT)
        if server_id(client) != server:
            raise nats.errors.ConnectionReconnectingError
    return []


async def _server_settings(client: Client, settings: Settings) -> list[dict[str, Any]]:
    """A broker tells its settings only to its system account and on its monitoring port."""
    with contextlib.suppress(nats.errors.NoRespondersError, nats.errors.TimeoutError):
        return [json.loads((await client.request(SERVER_SETTINGS, b"", TIMEOUT)).data)["data"]]
    if (address := client.connected_url) is None:
        raise nats.errors.ConnectionReconnectingError
    host = address.netloc.rpartition("@")[2].rpartition(":")[0]
    monitors = servers(settings.nats_monitor or f"http://{host}:8222")
    asked = (asyncio.to_thread(_fetch_json, f"{url.rstrip('/')}/varz") for url in monitors)
    nodes = [n for n in await asyncio.gather(*asked, return_exceptions=True) if isinstance(n, dict)]
    # The usual port may belong to another server on that host.
    return [n for n in nodes if settings.nats_monitor or n.get("server_id") == server_id(client)]


def _fetch_json(url: str) -> dict[str, Any]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=TIMEOUT) as reply:
        return dict(json.load(reply))
