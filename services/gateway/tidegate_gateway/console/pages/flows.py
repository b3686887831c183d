"""Serves the list of flows, and a flow's page."""

from typing import Annotated, Any, NamedTuple

from litestar import get
from litestar.params import FromPath, FromQuery, QueryParameter

from tidegate.basics.ranges import END
from tidegate.model.catalog import Catalog
from tidegate.project import overrides, templates, variables
from tidegate.project.checks.schedules import PRESETS
from tidegate.project.definitions import Flow
from tidegate.project.schedules import weekday_times
from tidegate.steps.outline import Outline
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api import etags, flows
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, access, named
from tidegate_gateway.console import charts, flow_rows, paging
from tidegate_gateway.console.rendering import ROWS, Page, page
from tidegate_gateway.projection import backlogs
from tidegate_gateway.projection import runs as run_queries
from tidegate_gateway.projection.snapshot import Snapshot


@get("/flows")
async def flow_list(
    gateway: Backend,
    request: AnyRequest,
    q: FromQuery[str] = "",
    # Litestar keeps the name `state` for itself.
    in_state: Annotated[flow_rows.State | None, QueryParameter(name="state")] = None,
    starts: FromQuery[flow_rows.Start | None] = None,
    sort: FromQuery[flow_rows.Order] = "name",
    cursor: Cursor = None,
) -> Page:
    asker, wanted = access(request), flow_rows.Wanted(q, in_state, starts, sort)

    def read(view: Snapshot) -> dict[str, Any]:
        found = paging.cut(flow_rows.matching(view, wanted), cursor)
        rows = [flow_rows.row(view, asker, flow) for flow in found.items]
        return {"found": found, "rows": rows, "flow_count": len(view.catalog.flows)}

    return page(request, "flows", wanted=wanted, **await gateway.projection.search(read))


class _Input(NamedTuple):
    name: str
    type: str
    needed: bool
    description: str | None
    default: str | None


def _inputs(catalog: Catalog, definition: Flow, asker: Access) -> list[_Input]:
    """An operator needs the names to run the flow. The rest is part of the definition."""
    slots, found = overrides.slots(catalog.variables, definition), []
    for name, variable in {**catalog.variables, **definition.variables}.items():
        if not slots[name].secret:
            default = f"from {variable.env}" if variable.env else variables.default_text(variable)
            told = (variable.description, default) if asker.admin else (None, None)
            found.append(_Input(name, variable.type, slots[name].needed, *told))
    return found


def _for_admin(catalog: Catalog, definition: Flow, base_url: str) -> dict[str, Any]:
    schedule, trigger = definition.schedule, definition.url_trigger
    webhook = catalog.addressed.get(definition.webhook or "")
    source = catalog.webhooks.get(definition.source or "")
    return {
        "webhook_url": webhook.url(base_url) if webhook else None,
        "webhook_token": bool(webhook and webhook.definition.token),
        "lanes": source.definition.lanes if source else 1,
        "presets": PRESETS,
        "schedule_tag": etags.of(schedule),
        "weekdays": weekday_times.ENGLISH,
        "skipped_days": list(map(weekday_times.weekday, schedule.skip_days)) if schedule else [],
        "secret": templates.sole_name(trigger.token or "") if trigger else None,
        "steps": Outline(definition).steps,
    }


@get("/flows/{name:str}")
async def flow_page(
    gateway: Backend,
    request: AnyRequest,
    name: FromPath[str],
    span: FromQuery[charts.SpanName] = "hour",
    cursor: Cursor = None,
) -> Page:
    asker, base_url = access(request), gateway.base_url(request)

    def read(view: Snapshot) -> dict[str, Any]:
        catalog = view.catalog
        flow = named(catalog.flows, "flow", name)
        return {
            **flow_rows.row(view, asker, flow, base_url)._asdict(),
            "runs": list(map(asker.run, run_queries.search(view, [name], None, END, 10).items)),
            "parked": backlogs.parked(view).get(name, 0),
            "scheduled": flow.definition.schedule is not None,
            "in_batches": flow.definition.batch is not None,
            "while_off": flow_rows.while_off(flow.definition),
            "charts": charts.of_flow(view, flow.id, charts.SPANS[span]),
            "inputs": _inputs(catalog, flow.definition, asker),
            **(_for_admin(catalog, flow.definition, base_url) if asker.admin else {}),
        }

    found = await gateway.projection.search(read)
    held = await flows.held_of(gateway, asker, name, ROWS, cursor) if found["flow"].held else None
    return page(request, "flow", held=held, span=span, spans=charts.SPANS, **found)


handlers = [flow_list, flow_page]
