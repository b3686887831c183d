"""Serves the Overview."""

from itertools import islice
from typing import Any

from litestar import get

from tidegate.basics.ranges import END
from tidegate_gateway.api import flows
from tidegate_gateway.api.backend import AnyRequest, Backend
from tidegate_gateway.console import charts
from tidegate_gateway.console.pages.flows import schedules_of
from tidegate_gateway.console.rendering import Page, page
from tidegate_gateway.projection import backlogs
from tidegate_gateway.projection import runs as run_queries
from tidegate_gateway.projection.flows import flow_status
from tidegate_gateway.projection.snapshot import Snapshot


@get("/")
async def overview(gateway: Backend, request: AnyRequest) -> Page:
    listed = await flows.page_of(gateway, request, 12, None)
    await gateway.backlog.freshen()

    def read(view: Snapshot) -> dict[str, Any]:
        off = (f for f in view.catalog.flows.values() if view.catalog.switch(f).off_because)
        return {
            "charts": charts.overview(view, gateway.backlog.now, gateway.backlog.peaks),
            "stopped": [flow_status(view, flow, "") for flow in islice(off, 10)],
            "held": backlogs.held(view),
            "parked": backlogs.parked(view),
            "runs": run_queries.search(view, None, None, END, 10).items,
            "schedules": schedules_of(view.catalog, [flow.name for flow in listed.items]),
        }

    return page(request, "overview", flows=listed, **await gateway.projection.search(read))


handlers = [overview]
