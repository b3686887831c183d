"""Serves the lists of runs and of triggers."""

from itertools import islice

from litestar import get
from litestar.params import FromQuery

from tidegate.basics.statuses import Status
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, before
from tidegate_gateway.console.rendering import ROWS, Page, page
from tidegate_gateway.projection import runs as run_queries
from tidegate_gateway.projection import search
from tidegate_gateway.projection.filters import Filter
from tidegate_gateway.projection.snapshot import Snapshot


@get(["/runs", "/triggers"])
async def history(
    gateway: Backend,
    request: AnyRequest,
    flow: FromQuery[str | None] = None,
    status: FromQuery[Status | None] = None,
    cursor: Cursor = None,
) -> Page:
    kind = request.url.path.strip("/")

    def read(view: Snapshot) -> object:
        if kind == "runs":
            return run_queries.search(view, [flow] if flow else None, status, before(cursor), ROWS)
        return search.search(view, [Filter(flow, None, status)], before(cursor), ROWS)

    names = list(islice(gateway.service.catalog.current.flows, 500))
    found = await gateway.projection.search(read)
    return page(
        request,
        "history",
        found=found,
        flow=flow,
        status=status,
        names=names,
        statuses=list(Status),
    )


handlers = [history]
