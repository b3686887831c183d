"""Serves the page of open failures, grouped by their cause."""

from typing import Any

from litestar import get
from litestar.params import FromQuery

from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, named
from tidegate_gateway.console import paging
from tidegate_gateway.console.rendering import Page, page
from tidegate_gateway.projection import causes
from tidegate_gateway.projection.snapshot import Snapshot


@get("/failures")
async def failures(
    gateway: Backend, request: AnyRequest, flow: FromQuery[str | None] = None, cursor: Cursor = None
) -> Page:
    def read(view: Snapshot) -> dict[str, Any]:
        flows = view.catalog.flows
        groups = causes.open_ones(view, flow and named(flows, "flow", flow).name)
        shown = paging.cut(groups, cursor)
        return {
            "groups": shown,
            "count": sum(group.count for group in groups),
            "batched": {one.flow for one in shown.items if flows[one.flow].definition.batch},
            "inactive": {one.flow for one in shown.items if view.why_inactive(flows[one.flow])},
        }

    return page(request, "failures", flow=flow, **await gateway.projection.search(read))


handlers = [failures]
