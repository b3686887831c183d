"""Serves the routes that read, edit, activate and deactivate flows and their schedules."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated

from litestar import Response, Router, delete, get, post, put
from litestar.params import FromPath, FromQuery, QueryParameter
from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow, FlowActivated, FlowDeactivated
from tidegate.project import conversion
from tidegate.project.definitions import Flow, Project, Schedule
from tidegate.replies import FlowStatus, HeldKey, Page
from tidegate_gateway.access.roles import WITHHELD, Access
from tidegate_gateway.api import etags
from tidegate_gateway.api.backend import (
    AnyRequest,
    Backend,
    Cursor,
    DiscardWaiting,
    Gateway,
    Limit,
    access,
    before,
    json_body,
    named,
    page_by_name,
    takes,
)
from tidegate_gateway.api.etags import IfMatch
from tidegate_gateway.projection import held_keys
from tidegate_gateway.projection.flows import flow_status
from tidegate_gateway.projection.snapshot import Snapshot


async def status_of(gateway: Gateway, request: AnyRequest, name: str) -> FlowStatus:
    def read(view: Snapshot) -> FlowStatus:
        flow = named(_visible(view, request), "flow", name)
        return access(request).flow(flow_status(view, flow, gateway.base_url(request)))

    return await gateway.projection.search(read)


def _visible(view: Snapshot, request: AnyRequest) -> Mapping[str, AppliedFlow]:
    flows, asker = view.catalog.flows, access(request)
    return flows if asker.flows is None else {n: f for n, f in flows.items() if asker.sees(n)}


async def page_of(
    gateway: Gateway, request: AnyRequest, limit: int, cursor: str | None
) -> Page[FlowStatus]:
    asker, base_url = access(request), gateway.base_url(request)

    def read(view: Snapshot) -> Page[FlowStatus]:
        flows = _visible(view, request)
        return page_by_name(
            flows, cursor, limit, lambda flow: asker.flow(flow_status(view, flow, base_url))
        )

    return await gateway.projection.search(read)


@get(summary="List flows by name")
async def list_flows(
    gateway: Backend, request: AnyRequest, limit: Limit = 100, cursor: Cursor = None
) -> Page[FlowStatus]:
    return await page_of(gateway, request, limit, cursor)


def _tagged(status: FlowStatus) -> Response[FlowStatus]:
    headers = {"ETag": etags.of(status.definition)} if status.definition else {}
    return Response(status, headers=headers)


@get("/{name:str}", summary="One flow, with its definition")
async def get_flow(
    gateway: Backend, request: AnyRequest, name: FromPath[str]
) -> Response[FlowStatus]:
    return _tagged(await status_of(gateway, request, name))


async def held_of(
    gateway: Gateway, asker: Access, name: str, limit: int, cursor: str | None
) -> Page[HeldKey]:
    after = before(cursor) if cursor else 0

    def read(view: Snapshot) -> tuple[tuple[str, ...], dict[int, HeldKey]]:
        flow = named(view.catalog.flows, "flow", name)
        webhook = view.catalog.webhook_of(flow)
        selectors = webhook.definition.key_selectors if webhook else ()
        return selectors, held_keys.after(view, flow, after, limit + 1)

    selectors, found = await gateway.projection.search(read)
    seqs = list(found)[:limit]
    if not asker.private:
        found = {seq: replace(one, last_error=WITHHELD) for seq, one in found.items()}
    elif selectors:
        value_of = partial(gateway.key_values.of, gateway.service.log)
        for seq in seqs:
            found[seq].key = await value_of(seq, found[seq].trigger_id, selectors)
    return Page([found[seq] for seq in seqs], str(seqs[-1]) if len(found) > limit else None)


@get("/{name:str}/held", summary="List a flow's held keys, oldest first")
async def list_held(
    gateway: Backend,
    request: AnyRequest,
    name: FromPath[str],
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[HeldKey]:
    return await held_of(gateway, access(request), name, limit, cursor)


@put("/{name:str}", summary="Create or replace a flow", operation_class=takes(Flow))
async def put_flow(
    gateway: Backend,
    request: AnyRequest,
    name: FromPath[str],
    force: FromQuery[bool] = False,
    discard_waiting: DiscardWaiting = False,
    if_match: IfMatch = None,
) -> Response[FlowStatus]:
    flow = conversion.convert(await json_body(request), Flow, path=f"flows.{name}", camel=True)

    def with_it(project: Project) -> Project:
        etags.check(if_match, "the flow", *filter(None, [project.flows.get(name)]))
        return replace(project, flows=project.flows | {name: flow})

    await gateway.applier.edit(with_it, force=force, discard_waiting=discard_waiting)
    return _tagged(await status_of(gateway, request, name))


@delete("/{name:str}", summary="Remove a flow")
async def delete_flow(
    gateway: Backend,
    name: FromPath[str],
    force: FromQuery[bool] = False,
    discard_waiting: DiscardWaiting = False,
    if_match: IfMatch = None,
) -> None:
    def without(project: Project) -> Project:
        etags.check(if_match, "the flow", named(project.flows, "flow", name))
        return replace(project, flows={n: flow for n, flow in project.flows.items() if n != name})

    await gateway.applier.edit(without, force=force, discard_waiting=discard_waiting)


async def edit_flow(gateway: Gateway, name: str, change: Callable[[Flow], Flow]) -> None:
    await gateway.applier.edit(
        lambda p: replace(p, flows=p.flows | {name: change(named(p.flows, "flow", name))})
    )


async def _set_schedule(
    gateway: Gateway,
    name: str,
    schedule: Schedule | None,
    if_match: str | None,
    max_cycles: int | None = None,
) -> dict[str, str]:
    """Returns the reply's headers, which hold the new schedule's ETag."""

    def with_it(flow: Flow) -> Flow:
        etags.check(if_match, "the schedule or its flow", flow.schedule, flow)
        return replace(flow, schedule=schedule, max_cycles=max_cycles or flow.max_cycles)

    await edit_flow(gateway, name, with_it)
    return {"ETag": etags.of(schedule)}


@get("/{name:str}/schedule", summary="A flow's schedule, or null")
async def get_schedule(gateway: Backend, name: FromPath[str]) -> Response[Schedule | None]:
    catalog = await gateway.service.catalog.catch_up()
    schedule = named(catalog.flows, "flow", name).definition.schedule
    return Response(schedule, headers={"ETag": etags.of(schedule)})


@put("/{name:str}/schedule", summary="Set a flow's schedule", operation_class=takes(Schedule))
async def put_schedule(
    gateway: Backend,
    request: AnyRequest,
    name: FromPath[str],
    if_match: IfMatch = None,
    max_cycles: Annotated[int | None, QueryParameter(name="maxCycles", ge=1, le=1000)] = None,
) -> Response[FlowStatus]:
    schedule = conversion.convert(await json_body(request), Schedule, camel=True)
    headers = await _set_schedule(gateway, name, schedule, if_match, max_cycles)
    return Response(await status_of(gateway, request, name), headers=headers)


@delete("/{name:str}/schedule", summary="Remove a flow's schedule")
async def delete_schedule(
    gateway: Backend, name: FromPath[str], if_match: IfMatch = None
) -> Response[None]:
    return Response(None, headers=await _set_schedule(gateway, name, None, if_match))


@post("/{name:str}/activate", status_code=200, summary="Reload Python code and resume a flow")
async def activate(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> FlowStatus:
    async def decide(catalog: Catalog) -> FlowActivated:
        return FlowActivated(name, named(catalog.flows, "flow", name).id, wall_clock.now())

    await gateway.service.catalog.change(decide)
    return await status_of(gateway, request, name)


@post("/{name:str}/deactivate", status_code=200, summary="Stop a flow after its current cycle")
async def deactivate(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> FlowStatus:
    async def decide(catalog: Catalog) -> FlowDeactivated | None:
        flow = named(catalog.flows, "flow", name)
        if catalog.switch(flow).off_because:
            return None
        return FlowDeactivated(name, flow.id, "deactivated by an operator", wall_clock.now())

    await gateway.service.catalog.change(decide)
    return await status_of(gateway, request, name)


router = Router(
    "/flows",
    route_handlers=[
        list_flows,
        get_flow,
        list_held,
        put_flow,
        delete_flow,
        get_schedule,
        put_schedule,
        delete_schedule,
        activate,
        deactivate,
    ],
    tags=["flows"],
)
