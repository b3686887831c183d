"""Keeps a connection to the broker, checks it after each reconnect, and raises if it is lost."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import nats.errors
import structlog
from nats.aio.client import Client

from tidegate.basics.errors import CannotStart
from tidegate.model import subjects
from tidegate.service import broker, clock_check, process_starts, trouble_news, write_errors
from tidegate.service.settings import Settings
from tidegate.store import damage, streams
from tidegate.store.errors import Conflict, OtherLog, Unavailable
from tidegate.store.log import Log, guard
from tidegate.store.troubles import persist

logger = structlog.get_logger()

_PROBE_SECONDS = 1.5
# An election takes about as long, and leaving a healthy node during one costs nothing.
_NODE_PATIENCE = 5.0


class Connection:
    def __init__(self, service: str, settings: Settings, default_store: int | None = None) -> None:
        # This log refuses calls from when the connection drops until the broker is checked again.
        self.log = Log(service)
        self.log_id = ""
        self.is_cut_off = False
        # A process may set a further check here, which runs each time before `log` accepts calls.
        self.check: Callable[[Log], Awaitable[None]] | None = None
        self._unchecked = Log(service)
        self._unchecked.unanswered = self.log.unanswered
        self.troubles = trouble_news.TroubleNews(self._unchecked)
        self._service = service
        self._settings = settings
        self._default_store = default_store
        self._address = broker.without_credentials(settings.nats)
        self._notices: asyncio.Queue[BaseException | None] = asyncio.Queue()
        self._jobs: list[asyncio.Task[None]] = []
        self._checked_servers: set[str] = set()
        self._drops = 0
        self._client = Client()
        self._last_error = ""

    @property
    def options(self) -> dict[str, Any]:
        return broker.options(self._settings) | {
            "error_cb": self._on_error,
            "closed_cb": self._on_closed,
            "disconnected_cb": self._on_disconnected,
            "reconnected_cb": self._on_reconnected,
        }

    async def open(self, connect: Callable[[], Awaitable[Client]]) -> None:
        """Connects and checks the broker, and waits for as long as the broker is away."""
        try:
            self._client = await connect()
        except nats.errors.Error as error:
            raise CannotStart(f"cannot connect to the broker at {self._address}: {error}") from None
        self._last_error = ""
        await self._persist("use the broker", self._listen)
        self._spawn(self.troubles.tell_forever())
        self._spawn(write_errors.watch(self._unchecked, self.log))
        await self._persist("use the broker", self._prepare)
        self._spawn(clock_check.watch(self.log, self._service))
        if broker.is_cluster(self._client):
            self._spawn(self._probe_forever())

    async def open_alone(self, name: str) -> None:
        """Connects without faststream, which a process with no subscribers does not need."""

        async def connect() -> Client:
            await self._client.connect(**self.options, name=f"tidegate-{name}")
            return self._client

        await self.open(connect)

    async def close(self) -> None:
        # nats-py's close() raises or hangs while the broker is away.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._client.close(), 1)

    async def watch(self) -> None:
        """Raises when the connection is lost for good, or comes back to another log."""
        while True:
            if error := await self._notices.get():
                raise error
            await self._persist("use the broker", self._prepare)
            logger.info("broker_reconnected")

    def start_over(self) -> None:
        """Accepts whichever log the broker has now. The process must hold nothing from the old."""
        self.log_id = ""
        self.log.seen.clear()
        self._notices.put_nowait(None)

    async def note_start(self, process: str) -> None:
        await persist("note a start", lambda: process_starts.note(self.log, process))

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                self._notices.put_nowait(task.exception())

        self._jobs.append(asyncio.create_task(job))
        self._jobs[-1].add_done_callback(ended)

    async def _listen(self) -> None:
        await self._unchecked.attach(self._client)
        await self._client.subscribe(subjects.TROUBLES, cb=self.troubles.hear)

    async def _prepare(self) -> None:
        client, log, drops = self._unchecked.client, self._unchecked, self._drops
        server = broker.server_id(client)
        broker.check_server(client)
        if not self._settings.accept_unsynced and server not in self._checked_servers:
            self._checked_servers |= await broker.check_nodes(client, self._settings)
        log_id = await broker.declare(client, self._settings, self._default_store)
        if self.log_id not in ("", log_id):
            raise OtherLog("the broker came back without the log that it had")
        self.log_id = log_id
        await clock_check.compare(log)
        await damage.against_memory(log, self.log.seen)
        # Files are damaged while a server is down, so one look for each of its starts is enough.
        checked = subjects.shared_value("checked", server)
        if await log.last(streams.SHARED_VALUES, checked) is None:
            await damage.against_itself(log)
            with contextlib.suppress(Conflict, Unavailable):
                await log.store(checked, b"", guard(0))
                await process_starts.note(log, "broker")
        if self.check:
            await self.check(log)
        if drops != self._drops:
            raise Unavailable("the connection dropped again")
        self.log.share(log)

    async def _probe_forever(self) -> None:
        """Tries writes, since a node cut off from its peers keeps clients but stores nothing."""

        async def probe() -> None:
            try:
                await self.log.store(subjects.shared_value("probe", "any"), b"")
            except Unavailable:
                self.is_cut_off = True
                raise
            self.is_cut_off = False

        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            await self._persist("write to the cluster", probe)

    async def _persist(self, doing: str, attempt: Callable[[], Awaitable[object]]) -> None:
        """Retries until it succeeds, and leaves a cluster's node on which it keeps failing."""
        since, drops = time.monotonic(), self._drops

        async def once() -> None:
            nonlocal since, drops
            try:
                await attempt()
            except (Unavailable, nats.errors.Error) as error:
                if self._client.is_closed:
                    raise ConnectionError("the broker closed the connection") from error
                if drops != self._drops or not self._client.is_connected:
                    since, drops = time.monotonic(), self._drops
                if time.monotonic() - since > _NODE_PATIENCE and broker.is_cluster(self._client):
                    await self._client.force_reconnect()
                raise Unavailable(str(error) or type(error).__name__) from error

        await persist(doing, once)

    async def _on_error(self, error: Exception) -> None:
        if (text := str(error) or type(error).__name__) != self._last_error:
            logger.warning("broker_unavailable", broker=self._address, error=text)
            self._last_error = text
        if "authorization violation" in text.lower():
            # Raising ends a first connect. On a reconnect it would only end the retries silently.
            self._notices.put_nowait(ConnectionError("the broker refused the credentials"))
            raise error

    async def _on_closed(self) -> None:
        self._notices.put_nowait(ConnectionError("the broker closed the connection"))

    async def _on_disconnected(self) -> None:
        self._drops += 1
        self.log.share(None)

    async def _on_reconnected(self) -> None:
        self._last_error = ""
        self._notices.put_nowait(None)
