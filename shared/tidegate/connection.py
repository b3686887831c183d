"""A checked connection to the broker that lasts, or else ends the process that needs it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import nats.errors
import structlog
from nats.aio.client import Client

from tidegate import broker
from tidegate.log import Log
from tidegate.settings import CannotStart, Settings
from tidegate.troubles import RETRY_PAUSE

logger = structlog.get_logger()


class Connection:
    def __init__(self, service: str, settings: Settings) -> None:
        self.log = Log(service)
        self.log_id = ""
        self._settings = settings
        self._address = broker.without_credentials(settings.nats)
        self._news: asyncio.Queue[Exception | None] = asyncio.Queue()
        self._last_error = ""

    @property
    def options(self) -> dict[str, Any]:
        return broker.options(self._settings) | {
            "error_cb": self._on_error,
            "closed_cb": self._on_closed,
            "reconnected_cb": self._on_reconnected,
        }

    async def open(self, connect: Callable[[], Awaitable[Client]]) -> None:
        """Waits for as long as the broker is away."""
        try:
            client = await connect()
        except nats.errors.Error as error:
            raise CannotStart(f"cannot connect to the broker at {self._address}: {error}") from None
        self.log_id = await self._prepare(client)
        self._client = client
        self._last_error = ""
        await self.log.attach(client)

    async def watch(self) -> None:
        """Raises when the connection is lost for good, or comes back to another log."""
        while True:
            if error := await self._news.get():
                raise error
            if await self._prepare(self._client) != self.log_id:
                raise ConnectionError("the broker came back without the log that it had")
            logger.info("broker_reconnected")

    async def _prepare(self, client: Client) -> str:
        while True:
            try:
                return await broker.prepare(client, self._settings)
            except nats.errors.Error as error:
                if client.is_closed:
                    raise ConnectionError("the broker closed the connection") from error
                self._report(error)
                await asyncio.sleep(RETRY_PAUSE)

    def _report(self, error: Exception) -> None:
        if (text := str(error) or type(error).__name__) != self._last_error:
            logger.warning("broker_unavailable", broker=self._address, error=text)
            self._last_error = text

    async def _on_error(self, error: Exception) -> None:
        self._report(error)
        if "authorization violation" in str(error).lower():
            # Raising ends a first connect. On a reconnect it would only end the retries silently.
            self._news.put_nowait(ConnectionError("the broker refused the credentials"))
            raise error

    async def _on_closed(self) -> None:
        self._news.put_nowait(ConnectionError("the broker closed the connection"))

    async def _on_reconnected(self) -> None:
        self._last_error = ""
        self._news.put_nowait(None)
