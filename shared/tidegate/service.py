"""The life cycle that all services share: connect, work, stop on a signal."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NoReturn

import structlog
import uvloop
from faststream import FastStream
from faststream.nats import NatsBroker, NatsMessage
from faststream.nats.security import NatsCredentials, NatsSecurity
from nats.aio.msg import Msg

from tidegate import metrics, process_log, subjects, traces, troubles
from tidegate.connection import Connection
from tidegate.live_catalog import LiveCatalog
from tidegate.log import TIMEOUT
from tidegate.settings import EXIT_CANNOT_START, CannotStart, Settings

logger = structlog.get_logger()


def _for_faststream(options: dict[str, Any]) -> dict[str, Any]:
    tls, credentials = options.pop("tls", None), options.pop("user_credentials", None)
    if credentials:
        return options | {"security": NatsCredentials(credentials, ssl_context=tls)}
    return options | {"security": NatsSecurity(ssl_context=tls)}


class Service:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.connection = Connection(name, settings)
        self.log = self.connection.log
        self.catalog = LiveCatalog(self.log)
        self.stopping = asyncio.Event()
        options = _for_faststream(self.connection.options)
        self._broker = NatsBroker(
            **options, name=f"tidegate-{name}", logger=None, apply_types=False
        )
        self._app = FastStream(self._broker, logger=None)
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def subscribe(self, subject: str, handle: Callable[[Msg], None], queue: str = "") -> None:
        """Calls `handle` for each signal. Call it before the first await."""

        async def as_it_is(message: NatsMessage) -> NatsMessage:
            return message

        @self._broker.subscriber(subject, queue=queue, decoder=as_it_is, no_reply=True)
        async def receive(message: NatsMessage) -> None:
            handle(message.raw_message)

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs a job in the background. If it fails, the process ends and is started afresh."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def when_ready(self, job: Callable[[], Awaitable[None]]) -> None:
        async def wait_and_run() -> None:
            await self.catalog.loaded.wait()
            await job()

        self.spawn(wait_and_run())

    def cancel_jobs(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not self._failure.done():
            self._failure.set_exception(error)

    async def _connect(self) -> None:
        await self.connection.open(self._broker.connect)
        await self._app.start()
        self.spawn(self.catalog.follow())
        self.spawn(self.connection.note_start(self.name))
        await self.connection.watch()

    async def _why_not_ready(self) -> str | None:
        if not (self.catalog.loaded.is_set() and await self._broker.ping(0.1)):
            return "the broker is not connected"
        stopping = (t for t in troubles.lasting() if t.holds_triggers and not t.subject)
        return self.log.write_error or next(map(str, stopping), None)

    async def _answer_health(self, reader: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        with contextlib.closing(out), contextlib.suppress(OSError, EOFError, ValueError):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), TIMEOUT)
            status, body = "200 OK", b""
            if b" /healthz" not in request and (cause := await self._why_not_ready()):
                status, body = "503 Service Unavailable", cause.encode()
            if b" /metrics" in request:
                status, body = "200 OK", metrics.text()
            head = f"HTTP/1.0 {status}\r\nContent-Type: {metrics.CONTENT_TYPE}\r\n"
            out.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def _answer_census(self, request: Msg) -> None:
        self.spawn(self.log.signal(request.reply, metrics.report(self.name)))

    async def run(self, work: Callable[["Service"], Coroutine[Any, Any, None]]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.stopping.set)
        if port := self.settings.health_port:
            await asyncio.start_server(self._answer_health, self.settings.host, port)
        self.subscribe(subjects.CENSUS, self._answer_census)
        traces.start(self.name)
        working = asyncio.create_task(work(self))
        self.spawn(self._connect())
        done, _ = await asyncio.wait([working, self._failure], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
        self.cancel_jobs()
        traces.flush()
        # faststream's stop() raises or hangs while the broker is away.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._app.stop(), 1)


def serve(
    name: str, settings: Settings, work: Callable[[Service], Coroutine[Any, Any, None]]
) -> NoReturn:
    """Runs `work`, which returns once it has wound down after `service.stopping`."""

    async def main() -> NoReturn:
        code = 0
        try:
            await Service(name, settings).run(work)
        except CannotStart as error:
            print(f"tidegate {name}: {error}", file=sys.stderr, flush=True)
            code = EXIT_CANNOT_START
        except Exception as error:
            # The system's own message, such as that the disk is full, needs no traceback.
            logger.error(
                "service_failed", error=str(error), exc_info=not isinstance(error, OSError)
            )
            code = 1
        # nats-py swallows cancellations, so waiting for every task to end could take for ever.
        os._exit(code)

    process_log.configure(name)
    # What is imported lives for ever, and most of the rest dies by reference count.
    gc.freeze()
    gc.set_threshold(10_000)
    uvloop.run(main())
