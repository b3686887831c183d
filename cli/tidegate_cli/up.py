"""`tidegate up`: the broker, the project file and every service, from one command."""

import asyncio
import contextlib
import os
import signal
import sys
from dataclasses import asdict, replace

from nats.aio.client import Client

from tidegate import broker, ports, process_log, project_file
from tidegate.answers import Unavailable
from tidegate.apply import Applier, missing_tokens
from tidegate.catalog import Catalog
from tidegate.connection import Connection
from tidegate.definitions import Project
from tidegate.faults import Invalid
from tidegate.live_catalog import LiveCatalog
from tidegate.secrets import Secrets
from tidegate.settings import SERVICES, CannotStart, Settings
from tidegate_cli import banner, data_lock, discovery, embedded_broker, nats_binary, step_code
from tidegate_cli.embedded_broker import EmbeddedBroker
from tidegate_cli.supervisor import Supervisor

_BROKER_PATIENCE = 15


def up(settings: Settings, *, force: bool, discard_waiting: bool) -> None:
    project = project_file.load(settings.project)
    if faults := missing_tokens(project, Secrets(settings.project)):
        raise Invalid(faults)
    # Only a warning: one flow's broken code must not keep every webhook from being stored.
    for fault in step_code.check(project, settings.project):
        print(f"Warning: {fault}", file=sys.stderr)
    lock = data_lock.acquire(settings.folder())
    with contextlib.suppress(OSError):
        (settings.data / ".gitignore").write_text("*\n")
    ports.check_free(settings.host, settings.port)
    embedded = None
    if not settings.nats:
        embedded = embedded_broker.configure(nats_binary.find(), settings.folder("broker"))
        max_store = settings.max_store or embedded_broker.default_max_store(embedded.folder)
        settings = replace(settings, nats=embedded.url, max_store=max_store)
    process_log.configure("up")
    running = discovery.Running(_local_url(settings), settings.admin_token(), str(settings.project))
    with discovery.announce(settings.data, running):
        asyncio.run(_Up(settings, project, embedded, force, discard_waiting).run(lock))


def _local_host(settings: Settings) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)


def _local_url(settings: Settings) -> str:
    host = _local_host(settings)
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"


class _Up:
    def __init__(
        self,
        settings: Settings,
        project: Project,
        embedded: EmbeddedBroker | None,
        force: bool,
        discard_waiting: bool,
    ) -> None:
        self._settings = settings
        self._project = project
        self._embedded = embedded
        self._consent = {"force": force, "discard_waiting": discard_waiting}

    async def run(self, lock: int) -> None:
        loop, supervisor = asyncio.get_running_loop(), Supervisor(lock)
        interrupted = loop.create_future()

        def on_signal(number: int) -> None:
            if not interrupted.done():
                interrupted.set_result("")
            elif number == signal.SIGINT:
                supervisor.kill()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # nohup asks for SIGHUP to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, on_signal, number)
        starting = asyncio.create_task(self._start(supervisor))
        ends = [interrupted, supervisor.gave_up]
        try:
            await asyncio.wait([starting, *ends], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if supervisor.gave_up.done():
                name = supervisor.gave_up.result()
                said = self._embedded.last_words() if self._embedded and name == "broker" else ""
                raise CannotStart(f"the {name} could not start\n{said}".strip())
        finally:
            starting.cancel()
            await supervisor.stop(*SERVICES)
            await supervisor.stop("broker")
            supervisor.close()

    async def _start(self, supervisor: Supervisor) -> None:
        if embedded := self._embedded:
            supervisor.start("broker", embedded.command, {}, embedded.folder, holds_lock=True)
            await embedded.listening()
        # Before any service, so that nothing runs or is refused under outdated definitions.
        catalog, changed = await self._apply()
        for name in SERVICES:
            command = [sys.executable, "-P", "-m", "tidegate_cli", "serve", name]
            supervisor.start(name, command, self._environment())
        await self._gateway_ready()
        supervisor.starting = False
        url = self._settings.public_url or _local_url(self._settings)
        print(banner.text(self._settings, url, catalog, changed), flush=True)

    async def _apply(self) -> tuple[Catalog, int]:
        connection = Connection("up", self._settings)
        client = Client()

        async def connect() -> Client:
            await client.connect(**connection.options)
            return client

        try:
            await asyncio.wait_for(connection.open(connect), _BROKER_PATIENCE)
            catalog = LiveCatalog(connection.log)
            applier = Applier(connection.log, catalog, Secrets(self._settings.project))
            changes = await applier.apply_file(self._project, **self._consent)
        except (TimeoutError, ConnectionError, Unavailable):
            address = broker.without_credentials(self._settings.nats)
            raise CannotStart(f"the broker at {address} does not answer") from None
        finally:
            with contextlib.suppress(Exception):
                await client.close()
        return catalog.current, len(changes)

    def _environment(self) -> dict[str, str]:
        """Settings travel here and not as arguments, which other users can see."""
        values = asdict(replace(self._settings, health_port=None))
        given = {f"TIDEGATE_{name.upper()}": value for name, value in values.items()}
        inherited = {name: value for name, value in os.environ.items() if name not in given}
        return inherited | {name: str(value) for name, value in given.items() if value is not None}

    async def _gateway_ready(self) -> None:
        host = _local_host(self._settings)
        while True:
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_connection(host, self._settings.port)
                with contextlib.closing(writer):
                    writer.write(b"GET /readyz HTTP/1.0\r\n\r\n")
                    answer = await reader.read()
                if b" 200 " in answer[:16] or b"store is full" in answer:
                    return
            await asyncio.sleep(0.05)
