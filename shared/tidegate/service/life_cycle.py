"""Runs the life cycle that all services share: connect, work, and stop on SIGINT or SIGTERM."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import msgspec
import structlog
import uvloop
from faststream.asgi import AsgiFastStream
from faststream.nats import NatsBroker, NatsMessage
from faststream.nats.security import NatsCredentials, NatsSecurity

from tidegate.basics.errors import CannotStart
from tidegate.model import subjects
from tidegate.service import health, metrics, process_log, pulse, traces
from tidegate.service.connection import Connection
from tidegate.service.settings import EXIT_CANNOT_START, Settings
from tidegate.store import signals
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.requester import Message
from tidegate.store.signals import ReportWanted

T = TypeVar("T")

logger = structlog.get_logger()


class _Broker(NatsBroker):
    def __init__(self, name: str, options: dict[str, Any]) -> None:
        tls, file = options.pop("tls", None), options.pop("user_credentials", None)
        security = NatsCredentials(file, ssl_context=tls) if file else NatsSecurity(ssl_context=tls)
        super().__init__(**options, security=security, name=name, logger=None, apply_types=False)

    async def stop(self, *failure: Any) -> None:
        # faststream's own stop() raises or hangs while the broker is away.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(super().stop(*failure), 1)


class Service:
    """A service's `set_up` adds its subscribers, jobs and `app.on_shutdown` hooks to this."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.name = name
        self.settings = settings
        self.connection = Connection(name, settings)
        self.log = self.connection.log
        self.catalog = LiveCatalog(self.log)
        self.stopping = asyncio.Event()
        self._broker = _Broker(f"tidegate-{name}", self.connection.options)
        self.app = AsgiFastStream(
            self._broker,
            asgi_routes=health.routes(self.log, self.catalog, self._broker),
            on_startup=[self._connect],
            after_startup=[self._follow_the_log],
            logger=None,
            serializer=None,
        )
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_signal(
        self, subject: str, kind: type[T], handle: Callable[[T], None], queue: str = ""
    ) -> None:
        """Of the processes that name the same `queue`, only one gets each signal."""
        self._subscribe(subject, kind, lambda content, _: handle(content), queue)

    def on_request(
        self, subject: str, kind: Any, answer: Callable[[T], AsyncIterator[object]], queue: str = ""
    ) -> None:
        """Requests are answered side by side, each with all that `answer` yields."""

        async def reply(content: T, inbox: str) -> None:
            async for part in answer(content):
                if inbox:
                    await signals.send(self.log, inbox, part)

        self._subscribe(subject, kind, lambda *request: self.spawn(reply(*request)), queue)

    def _subscribe(
        self, subject: str, kind: Any, handle: Callable[[Any, str], object], queue: str
    ) -> None:
        """The content is decoded as `kind`. A `Message` is handed over as it came."""
        decoder = msgspec.msgpack.Decoder(kind)

        async def decode(message: NatsMessage) -> tuple[object, str]:
            raw = message.raw_message
            whole = Message(raw.subject, raw.data, raw.headers)
            return whole if kind is Message else decoder.decode(raw.data), raw.reply

        @self._broker.subscriber(subject, queue=queue, decoder=decode, no_reply=True)
        async def receive(decoded: tuple[object, str]) -> None:
            try:
                handle(*decoded)
            except Exception:
                # faststream has no logger here, and would drop the error without a word.
                logger.exception("signal_failed", subject=subject)

    def spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs a job in the background. If it fails, the process ends and is started afresh."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def guarded(self, act: Callable[[], None]) -> None:
        """Calls a function for the event loop, which would only log its failure and go on."""
        try:
            act()
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)

    def when_ready(self, job: Callable[[], Awaitable[None]]) -> None:
        async def wait_and_run() -> None:
            await self.catalog.loaded.wait()
            await job()

        self.spawn(wait_and_run())

    async def cancel_jobs(self) -> None:
        for task in self._tasks:
            # nats-py can swallow the cancellation, and the job then fails as the connection closes.
            task.remove_done_callback(self._reap)
            task.cancel()

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not self._failure.done():
            self._failure.set_exception(error)

    async def _connect(self) -> None:
        await self.connection.open(self._broker.connect)

    async def _follow_the_log(self) -> None:
        self.spawn(self.catalog.follow())
        self.spawn(self.connection.note_start(self.name))
        self.spawn(self.connection.watch())

    async def _report(self, _: ReportWanted) -> AsyncIterator[metrics.Report]:
        yield metrics.report(self.name)

    async def _stop_when_asked(self) -> None:
        await self.stopping.wait()
        await self.app.stop()

    async def run(self, set_up: Callable[["Service"], None]) -> None:
        # faststream's own run() is avoided: it needs uvicorn and cannot end while it is connecting.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.stopping.set)
        pulse.keep_beating()
        if port := self.settings.health_port:
            # It is imported late, so that only a service with a health port loads granian.
            from tidegate.service import http_server

            self.spawn(
                http_server.create(self.app, self.settings.host, port, "--health-port").serve()
            )
        self.on_request(subjects.REPORTS, ReportWanted, self._report)
        traces.start(self.name)
        set_up(self)
        self.app.on_shutdown(self.cancel_jobs)
        self.spawn(self.app.start())
        ends = [asyncio.create_task(self._stop_when_asked()), self._failure]
        done, _ = await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
        traces.flush()


def serve(name: str, settings: Settings, set_up: Callable[[Service], None]) -> NoReturn:
    async def main() -> NoReturn:
        code = 0
        try:
            await Service(name, settings).run(set_up)
        except CannotStart as error:
            print(f"tidegate {name}: {error}", file=sys.stderr, flush=True)
            code = EXIT_CANNOT_START
        except Exception as error:
            # The system's own message, such as that the disk is full, needs no traceback.
            with_traceback = not isinstance(error, OSError)
            logger.error("service_failed", error=str(error), exc_info=with_traceback)
            code = 1
        # nats-py swallows cancellations, so waiting for every task to end could take for ever.
        os._exit(code)

    process_log.configure(name)
    # Garbage is collected rarely: imports live for ever, and most else dies by reference count.
    gc.freeze()
    gc.set_threshold(10_000)
    uvloop.run(main())
