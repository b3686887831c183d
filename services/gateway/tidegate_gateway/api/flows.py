"""Routes for flows."""

from datetime import UTC, datetime

from litestar import Router, delete, get, post, put
from litestar.params import FromPath

from tidegate import shapes
from tidegate.catalog import Catalog
from tidegate.definitions import Flow
from tidegate.events import FlowActivated, FlowDeactivated
from tidegate.replies import FlowStatus, Page
from tidegate_gateway.api.backend import (
    AnyRequest,
    Backend,
    Cursor,
    DiscardWaiting,
    Gateway,
    Limit,
    json_body,
    named,
    page_by_name,
    takes,
)
from tidegate_gateway.projection.flows import flow_status


async def _status(gateway: Gateway, request: AnyRequest, name: str) -> FlowStatus:
    return await gateway.projection.search(
        lambda view: flow_status(
            view, named(view.catalog.flows, "flow", name), gateway.base_url(request)
        )
    )


@get(summary="List flows by name")
async def list_flows(
    gateway: Backend, request: AnyRequest, limit: Limit = 100, cursor: Cursor = None
) -> Page[FlowStatus]:
    return await gateway.projection.search(
        lambda view: page_by_name(
            view.catalog.flows,
            cursor,
            limit,
            lambda f: flow_status(view, f, gateway.base_url(request)),
        )
    )


@get("/{name:str}", summary="One flow, with its definition")
async def get_flow(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> FlowStatus:
    return await _status(gateway, request, name)


@put("/{name:str}", summary="Create or replace a flow", operation_class=takes(Flow))
async def put_flow(
    gateway: Backend,
    request: AnyRequest,
    name: FromPath[str],
    discard_waiting: DiscardWaiting = False,
) -> FlowStatus:
    flow = shapes.convert(await json_body(request), Flow, path=f"flows.{name}", camel=True)
    await gateway.applier.edit_flow(name, flow, discard_waiting=discard_waiting)
    return await _status(gateway, request, name)


@delete("/{name:str}", summary="Remove a flow")
async def delete_flow(
    gateway: Backend, name: FromPath[str], discard_waiting: DiscardWaiting = False
) -> None:
    named((await gateway.service.catalog.catch_up()).flows, "flow", name)
    await gateway.applier.edit_flow(name, None, discard_waiting=discard_waiting)


@post("/{name:str}/activate", status_code=200, summary="Reload Python code and resume a flow")
async def activate(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> FlowStatus:
    async def decide(catalog: Catalog) -> FlowActivated:
        return FlowActivated(name, named(catalog.flows, "flow", name).id, datetime.now(UTC))

    await gateway.service.catalog.change(decide)
    return await _status(gateway, request, name)


@post("/{name:str}/deactivate", status_code=200, summary="Stop a flow after its current cycle")
async def deactivate(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> FlowStatus:
    async def decide(catalog: Catalog) -> FlowDeactivated | None:
        flow = named(catalog.flows, "flow", name)
        if catalog.switch(flow).off_because:
            return None
        return FlowDeactivated(name, flow.id, "deactivated by an operator", datetime.now(UTC))

    await gateway.service.catalog.change(decide)
    return await _status(gateway, request, name)


router = Router(
    "/flows",
    route_handlers=[list_flows, get_flow, put_flow, delete_flow, activate, deactivate],
    tags=["flows"],
)
