"""Gathers the data for each of the console's pages and renders its template."""

from itertools import islice
from typing import Any

from litestar import Response, Router, get
from litestar.params import FromPath, FromQuery

from tidegate.basics.ranges import END
from tidegate.basics.statuses import Status
from tidegate.model.catalog import Catalog
from tidegate.project import overrides, templates, variables
from tidegate.project.checks.schedules import PRESETS
from tidegate.project.definitions import Flow
from tidegate.project.schedules import sentences, weekday_times
from tidegate.replies import CycleStatus, LogLine, RunDetail, StepStatus, TriggerStatus
from tidegate.steps.outline import Outline
from tidegate.store.objects import Gone
from tidegate_gateway.api import etags, flows, runs, topics, triggers, webhooks
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, access, before, named
from tidegate_gateway.console import charts, payloads
from tidegate_gateway.console.rendering import page
from tidegate_gateway.projection import backlogs, courses, search
from tidegate_gateway.projection import runs as run_queries
from tidegate_gateway.projection import triggers as trigger_queries
from tidegate_gateway.projection.flows import flow_status
from tidegate_gateway.projection.snapshot import Snapshot

ROWS = 50
_LATEST = 15
Page = Response[bytes]


def _schedules(catalog: Catalog, names: list[str]) -> dict[str, str]:
    found = {}
    for flow in filter(None, map(catalog.flows.get, names)):
        if (table := catalog.timetable(flow)) and flow.definition.schedule:
            found[flow.name] = sentences.describe(flow.definition.schedule, table, "en")
    return found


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
            "schedules": _schedules(view.catalog, [flow.name for flow in listed.items]),
        }

    return page(request, "overview", flows=listed, **await gateway.projection.search(read))


@get("/flows")
async def flow_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    listed = await flows.page_of(gateway, request, ROWS, cursor)
    schedules = _schedules(gateway.service.catalog.current, [flow.name for flow in listed.items])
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
            "schedules": _schedules(catalog, [name]),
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
        held=await flows.held_of(gateway, name, ROWS, cursor),
        presets=PRESETS,
        schedule_tag=etags.of(schedule),
        weekdays=weekday_times.ENGLISH,
        skipped_days=list(map(weekday_times.weekday, schedule.skip_days)) if schedule else [],
        secret=templates.sole_name(trigger.token or "") if trigger else None,
        steps=Outline(definition).steps,
        **await gateway.projection.search(read),
    )


def _latest(view: Snapshot, source: str) -> list[TriggerStatus]:
    return search.search(view, [search.Filter(webhook=source)], END, _LATEST).items


@get("/webhooks")
async def webhook_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    listed = await webhooks.page_of(gateway, request, ROWS, cursor)
    return page(request, "webhooks", webhooks=listed)


@get("/webhooks/{name:str}")
async def webhook_page(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> Page:
    webhook = await webhooks.status_of(gateway, request, name)
    definition = gateway.service.catalog.current.webhooks[name].definition
    latest = await gateway.projection.search(lambda view: _latest(view, name))
    secret = templates.sole_name(definition.token or "")
    return page(
        request,
        "webhook",
        webhook=webhook,
        definition=definition,
        secret=secret,
        triggers=latest,
    )


@get("/topics")
async def topic_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    return page(request, "topics", topics=await topics.page_of(gateway, ROWS, cursor))


@get("/topics/{name:str}")
async def topic_page(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> Page:
    def read(view: Snapshot) -> dict[str, Any]:
        topic = named(view.catalog.topics, "topic", name)
        return {
            "topic": topics.status(view, topic),
            "definition": topic.definition,
            "triggers": _latest(view, name),
        }

    return page(request, "topic", **await gateway.projection.search(read))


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
        return search.search(view, [search.Filter(flow, None, status)], before(cursor), ROWS)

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


def _by_cycle(run: RunDetail) -> dict[str, dict[int | None, list[LogLine]]]:
    """Groups the lines that steps wrote by trigger id, and then by step."""
    lines: dict[str, dict[int | None, list[LogLine]]] = {}
    for line in run.log:
        if line.trigger_id and line.step:
            lines.setdefault(line.trigger_id, {}).setdefault(line.step, []).append(line)
    return lines


def _steps_of_cycles(
    view: Snapshot, run: RunDetail, cycles: list[CycleStatus]
) -> list[list[StepStatus]]:
    steps = []
    for cycle in cycles:
        found = trigger_queries.by_id(view, cycle.id, count_ahead=False)
        own = (row for row in (found.cycles if found else ()) if row["run_id"] == run.id)
        attempts = (one for one in map(courses.attempt, own) if one.started_at == cycle.started_at)
        steps.append(next((one.steps for one in attempts), []))
    return steps


@get("/runs/{run_id:str}")
async def run_page(gateway: Backend, request: AnyRequest, run_id: FromPath[str]) -> Page:
    run = await runs.detail_of(gateway, access(request), run_id)
    running = gateway.projection.read(lambda view: run_queries.cycles_in_progress(view, run))
    cycles, members = list[CycleStatus](), dict[str | None, list[str]]()
    for one in run.triggers:
        members.setdefault(one.batch, []).append(one.id)
        cycles += [one] if one.batch in (None, one.id) else ()
    steps = await gateway.projection.search(lambda view: _steps_of_cycles(view, run, cycles))
    shown = {"cycles": cycles, "members": members, "steps": steps, "running": running}
    return page(request, "run", run=run, lines=_by_cycle(run), **shown)


@get("/triggers/{trigger_id:str}")
async def trigger_page(gateway: Backend, request: AnyRequest, trigger_id: FromPath[str]) -> Page:
    trigger = await triggers.detail_of(gateway, access(request), trigger_id)

    def inactive(view: Snapshot) -> list[str]:
        stopped = (view.catalog.flows.get(run.flow) for run in trigger.runs if run.stopped)
        return [flow.name for flow in stopped if flow and view.why_inactive(flow)]

    return page(
        request,
        "trigger",
        trigger=trigger,
        inactive=gateway.projection.read(inactive),
        topics=gateway.service.catalog.current.topics,
    )


@get("/triggers/{trigger_id:str}/request")
async def request_fragment(
    gateway: Backend, request: AnyRequest, trigger_id: FromPath[str]
) -> Page:
    try:
        event = await triggers.payload_of(gateway, trigger_id)
        preview = await payloads.preview(gateway.service.log, event)
    except Gone:
        event, preview = None, None
    return page(request, "request", event=event, preview=preview)


router = Router(
    "/",
    route_handlers=[
        overview,
        flow_list,
        flow_page,
        webhook_list,
        webhook_page,
        topic_list,
        topic_page,
        history,
        run_page,
        trigger_page,
        request_fragment,
    ],
    include_in_schema=False,
)
