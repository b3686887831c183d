"""Serves the list of flows, and a flow's page."""

from typing import Any

from litestar import get
from litestar.params import FromPath

from tidegate.basics.ranges import END
from tidegate.model.catalog import Catalog
from tidegate.project import overrides, templates, variables
from tidegate.project.checks.schedules import PRESETS
from tidegate.project.definitions import Flow
from tidegate.project.schedules import sentences, weekday_times
from tidegate.steps.outline import Outline
from tidegate_gateway.api import etags, flows
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, access
from tidegate_gateway.console.rendering import ROWS, Page, page
from tidegate_gateway.projection import backlogs
from tidegate_gateway.projection import runs as run_queries
from tidegate_gateway.projection.snapshot import Snapshot


def schedules_of(catalog: Catalog, names: list[str]) -> dict[str, str]:
    found = {}
    for flow in filter(None, map(catalog.flows.get, names)):
        if (table := catalog.timetable(flow)) and flow.definition.schedule:
            found[flow.name] = sentences.describe(flow.definition.schedule, table, "en")
    return found


@get("/flows")
async def flow_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    listed = await flows.page_of(gateway, request, ROWS, cursor)
    schedules = schedules_of(gateway.service.catalog.current, [flow.name for flow in listed.items])
    return page(request, "flows", flows=listed, schedules=schedules)


@get("/flows/{name:str}")
async def flow_page(
    gateway: Backend, request: AnyRequest, name: FromPath[str], cursor: Cursor = None
) -> Page:
    flow = await flows.status_of(gateway, request, name)
    definition = flow.definition or Flow([])

    def read(view: Snapshot) -> dict[str, Any]:
        catalog = view.catalog
        scope = {**catalog.variables, **definition.variables}
        slots = overrides.slots(catalog.variables, definition)
        webhook = catalog.addressed.get(flow.webhook or "")
        source = catalog.webhooks.get(definition.source or "")
        return {
            "runs": run_queries.search(view, [name], None, END, 10).items,
            "parked": backlogs.parked(view).get(name, 0),
            "schedules": schedules_of(catalog, [name]),
            "inputs": [
                (n, v, variables.default_text(v)) for n, v in scope.items() if not slots[n].secret
            ],
            "webhook_url": webhook.url(gateway.base_url(request)) if webhook else None,
            "lanes": source.definition.lanes if source else 1,
            "timezone": catalog.timezone,
        }

    schedule, trigger = definition.schedule, definition.url_trigger
    return page(
        request,
        "flow",
        flow=flow,
        held=await flows.held_of(gateway, access(request), name, ROWS, cursor),
        presets=PRESETS,
        schedule_tag=etags.of(schedule),
        weekdays=weekday_times.ENGLISH,
        skipped_days=list(map(weekday_times.weekday, schedule.skip_days)) if schedule else [],
        secret=templates.sole_name(trigger.token or "") if trigger else None,
        steps=Outline(definition).steps,
        **await gateway.projection.search(read),
    )


handlers = [flow_list, flow_page]
