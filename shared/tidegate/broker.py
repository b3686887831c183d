"""How to connect to a broker, and whether it is one that can keep the promises."""

import asyncio
import json
import re
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError

from tidegate import streams
from tidegate.log import RETRY_PAUSE, TIMEOUT
from tidegate.settings import CannotStart, Settings
from tidegate.units import MIB

OLDEST_VERSION = (2, 12, 1)
SERVER_SETTINGS = "$SYS.REQ.SERVER.PING.VARZ"
_NAME_IN_USE = 10058
_NO_ROOM = 10047

OPTIONS: dict[str, Any] = {
    "max_reconnect_attempts": -1,
    "reconnect_time_wait": RETRY_PAUSE,
    # Refuses a publish while disconnected, where it could be stored long after its 503.
    "pending_size": 0,
    # The default takes minutes to notice a silent network.
    "ping_interval": 2,
    "max_outstanding_pings": 3,
}


def servers(url: str) -> list[str]:
    return [server.strip() for server in url.split(",")]


def without_credentials(url: str) -> str:
    return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", server) for server in servers(url))


def passwords(url: str) -> set[str]:
    parts = map(urlsplit, servers(url))
    return {secret for part in parts if (secret := part.password or part.username)}


def parse_version(text: str) -> tuple[int, ...]:
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def check_version(version: tuple[int, ...]) -> None:
    if version < OLDEST_VERSION:
        raise CannotStart(
            f"nats-server {'.'.join(map(str, version))} is too old: Tidegate needs 2.12.1 or "
            "later, because older ones silently ignore features that it relies on"
        )


async def prepare(client: Client, settings: Settings) -> str:
    """Checks the broker and declares the streams. Gives the log's id."""
    version = client.connected_server_version
    check_version((version.major, version.minor, version.patch))
    if client.max_payload < MIB:
        raise CannotStart("the broker's max_payload must be at least 1MB, which is its default")
    if not settings.accept_unsynced:
        await _check_sync(client, settings)
    js = client.jetstream(timeout=TIMEOUT)
    while True:
        try:
            await streams.declare(js, settings.max_store)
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


async def _check_sync(client: Client, settings: Settings) -> None:
    server = await _server_settings(client, settings)
    way_out = "or pass --accept-unsynced to accept that a power cut loses accepted triggers"
    if server is None:
        raise CannotStart(
            "cannot tell whether the broker syncs before it acknowledges. Give it "
            "`sync_interval: always` and `http_port: 8222` (or name its monitoring address with "
            f"--nats-monitor), {way_out}"
        )
    config = server.get("jetstream", {}).get("config")
    if not config:
        raise CannotStart("the broker runs without JetStream; add a `jetstream` block to it")
    if not config.get("sync_always"):
        raise CannotStart(
            "the broker acknowledges writes before they are on disk. Set `sync_interval: always` "
            f"in its `jetstream` block, {way_out}"
        )


async def _server_settings(client: Client, settings: Settings) -> dict[str, Any] | None:
    """A broker tells its settings only to its system account and on its monitoring port."""
    try:
        return dict(json.loads((await client.request(SERVER_SETTINGS, b"", TIMEOUT)).data)["data"])
    except (nats.errors.NoRespondersError, nats.errors.TimeoutError):
        pass
    address = client.connected_url
    if address is None:
        raise nats.errors.ConnectionReconnectingError
    host = address.netloc.rpartition("@")[2].rpartition(":")[0]
    monitor = (settings.nats_monitor or f"http://{host}:8222").rstrip("/")
    try:
        server = await asyncio.to_thread(_fetch_json, f"{monitor}/varz")
    except (OSError, ValueError):
        return None
    # The usual port may belong to another server on that host.
    return server if settings.nats_monitor or server.get("port") == address.port else None


def _fetch_json(url: str) -> dict[str, Any]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=TIMEOUT) as reply:
        return dict(json.load(reply))
