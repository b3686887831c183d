"""Runs `tidegate up`: starts the broker, applies the project file and keeps the services up."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tidegate.basics.errors import CannotStart
from tidegate.service import ports, process_log, process_starts, write_errors
from tidegate.service.connection import Connection
from tidegate.service.settings import SERVICES, Settings
from tidegate.store.errors import OtherLog
from tidegate.store.troubles import persist
from tidegate_cli.up import banner, data_lock, discovery, embedded_broker, nats_binary
from tidegate_cli.up.embedded_broker import EmbeddedBroker
from tidegate_cli.up.start_file import StartFile
from tidegate_cli.up.supervisor import Supervisor

if TYPE_CHECKING:
    from tidegate_cli.up.watcher import Watcher

# After a broker's restart, this is long enough for its old write error to be forgotten.
_RESTART_PAUSE = 5.0


class Wishes(NamedTuple):
    """Holds the flags that are for `up` itself, and not for its services."""

    force: bool
    discard_waiting: bool
    watch: bool


def up(settings: Settings, wishes: Wishes) -> None:
    watcher = None
    if wishes.watch:
        # Only a developer's `up` needs the libraries behind this.
        from tidegate_cli.up.watcher import Watcher

        watcher = Watcher(settings.project)
    file = StartFile(settings, force=wishes.force, discard_waiting=wishes.discard_waiting)
    if settings.project.is_symlink() and settings.data.name == ".tidegate":
        print(
            f"Warning: the project is a link, and its log is in {settings.data}. Deleting that "
            "release would delete the log; move it outside the releases and name it with --data",
            file=sys.stderr,
        )
    lock = data_lock.acquire(settings.folder())
    with contextlib.suppress(OSError):
        (settings.data / ".gitignore").write_text("*\n")
    ports.check_free(settings.host, settings.port)
    embedded = None
    if not settings.nats:
        embedded = embedded_broker.configure(nats_binary.find(), settings.folder("broker"))
        if cause := embedded.disk_error():
            raise CannotStart(f"cannot write to the data folder {settings.data}: {cause}")
        settings = replace(settings, nats=embedded.url)
    process_log.configure("up")
    running = discovery.Running(
        url=_local_url(settings),
        token=settings.admin_token(),
        project=str(settings.project),
        data=str(settings.data),
        env_file=str(settings.env_file) if settings.env_file else None,
    )
    with discovery.announce(settings.data, running):
        asyncio.run(_Up(settings, file, embedded, watcher).run(lock))


def _local_host(settings: Settings) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)


def _local_url(settings: Settings) -> str:
    host = _local_host(settings)
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"


async def _together(jobs: list[Coroutine[None, None, None]]) -> None:
    """A task group would wrap the first failure, which the command must be able to name."""
    tasks = list(map(asyncio.create_task, jobs))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class _Up:
    def __init__(
        self,
        settings: Settings,
        file: StartFile,
        embedded: EmbeddedBroker | None,
        watcher: "Watcher | None",
    ) -> None:
        self._watcher = watcher
        self._settings = settings
        self._file = file
        self._embedded = embedded
        default_store = embedded and embedded_broker.default_max_store(embedded.folder)
        self._connection = Connection("supervisor", settings, default_store or None)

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
        working = asyncio.create_task(self._work(supervisor))
        try:
            ends = [working, interrupted, supervisor.gave_up]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
            if supervisor.gave_up.done():
                name = supervisor.gave_up.result()
                said = self._embedded.last_words() if self._embedded and name == "broker" else ""
                raise CannotStart(f"the {name} could not start\n{said}".strip())
            self._say_stopping()
        finally:
            working.cancel()
            # The runner goes first, so that deliveries are accepted while its steps end.
            await supervisor.stop(*self._processes("runner"), patience=self._settings.stop_timeout)
            await supervisor.stop(*self._processes(*SERVICES))
            await self._connection.close()
            await supervisor.stop("broker")
            supervisor.close()

    def _processes(self, *services: str) -> dict[str, str]:
        """Returns the name of each process of these services, with its service."""
        return {
            f"{service} {number}" if number > 1 else service: service
            for service in services
            for number in range(1, self._settings.copies[service] + 1)
        }

    def _say_stopping(self) -> None:
        text = (
            f"Stopping. Steps in progress get up to {self._settings.stop_timeout:g} s to end; "
            "a second Ctrl-C ends everything at once.\n"
        )
        # The terminal or pipe may be gone. print() would keep the text, and fail again at exit.
        with contextlib.suppress(OSError):
            os.write(1, text.encode())

    async def _work(self, supervisor: Supervisor) -> None:
        connection = self._connection
        if embedded := self._embedded:
            supervisor.start("broker", embedded.command, {}, embedded.folder, holds_lock=True)
            await embedded.listening()
        await connection.open_alone("up")
        jobs = [self._stay_connected(), self._start(supervisor)]
        jobs += [self._mend_broker(embedded, supervisor)] if embedded else []
        await _together(jobs)

    async def _stay_connected(self) -> None:
        """Accepts a changed log, so that the services, which exit over it, can be restarted."""
        while True:
            with contextlib.suppress(OtherLog):
                await self._connection.watch()
            self._connection.start_over()

    async def _start(self, supervisor: Supervisor) -> None:
        log = self._connection.log
        # Earlier starts are forgotten, or restarting `up` would look like a crashing service.
        await persist("note a start", lambda: process_starts.forget(log))
        # The file is applied before any service starts, so none acts on outdated definitions.
        catalog, outcome = await self._file.apply(log)
        if self._watcher:
            await self._watcher.pass_earlier_runs(log)
        held_back = ["runner"] if self._file.lacks_the_code else []
        self._serve(supervisor, [name for name in SERVICES if name not in held_back])
        await self._gateway_ready()
        supervisor.starting = False
        url = self._settings.public_url or _local_url(self._settings)
        print(banner.text(self._settings, url, catalog, outcome), flush=True)

        async def serve_the_rest() -> None:
            await self._file.until_in_force(log, catalog)
            self._serve(supervisor, held_back)

        jobs = [serve_the_rest()]
        if self._watcher:
            reached = (_local_url(self._settings), self._settings.admin_token())
            jobs.append(self._watcher.run(*reached, log))
        await _together(jobs)

    def _serve(self, supervisor: Supervisor, names: list[str]) -> None:
        for name, service in self._processes(*names).items():
            command = [sys.executable, "-P", "-m", "tidegate_cli.serve", service]
            supervisor.start(name, command, self._settings.for_a_child(), beats=True)

    async def _mend_broker(self, embedded: EmbeddedBroker, supervisor: Supervisor) -> None:
        """After a failed write, only a restart makes nats-server write to that stream again."""
        while True:
            await asyncio.sleep(0.5)
            troubles = self._connection.troubles.current()
            failed = any(trouble.what == write_errors.CANNOT_WRITE for trouble in troubles)
            if failed and not await asyncio.to_thread(embedded.disk_error):
                supervisor.terminate("broker")
                await asyncio.sleep(_RESTART_PAUSE)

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
