"""Defines the routes behind `--health-port`. The gateway also has its own, on its main port."""

from faststream.asgi import AsgiResponse, get
from faststream.asgi.types import ASGIApp, Scope
from faststream.nats import NatsBroker

from tidegate.service import metrics
from tidegate.store import troubles
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log

_TEXT = {"Content-Type": metrics.CONTENT_TYPE}


def routes(log: Log, catalog: LiveCatalog, broker: NatsBroker) -> list[tuple[str, ASGIApp]]:
    async def healthz(_: Scope) -> AsgiResponse:
        return AsgiResponse()

    async def readyz(_: Scope) -> AsgiResponse:
        if not (catalog.loaded.is_set() and await broker.ping(0.1)):
            return AsgiResponse(b"the broker is not connected", 503, _TEXT)
        holding_all = (t for t in troubles.lasting() if t.holds_triggers and not t.subject)
        cause = log.write_error or next(map(str, holding_all), "")
        return AsgiResponse(cause.encode(), 503 if cause else 200, _TEXT)

    async def scrape(_: Scope) -> AsgiResponse:
        return AsgiResponse(metrics.text(), 200, _TEXT)

    return [("/healthz", get(healthz)), ("/readyz", get(readyz)), ("/metrics", get(scrape))]
