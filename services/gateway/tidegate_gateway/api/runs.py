"""Routes for runs."""

import asyncio
import contextlib
from typing import Annotated

from litestar import Router, get, post
from litestar.params import FromPath, FromQuery, QueryParameter

from tidegate import subjects
from tidegate.events import CancelRequested
from tidegate.replies import Page, RunDetail, RunStatus
from tidegate.statuses import Status
from tidegate_gateway.access import Access
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, Gateway, Limit, access, before
from tidegate_gateway.problems import Refuse
from tidegate_gateway.projection import runs

_CANCEL_WAIT = 5


async def _status(gateway: Gateway, run_id: str) -> RunStatus:
    run = await gateway.projection.find(lambda view: runs.status(view, run_id))
    if run is None:
        raise Refuse(404, "there is no such run")
    return run


async def detail_of(gateway: Gateway, asker: Access, run_id: str) -> RunDetail:
    run = await _status(gateway, run_id)
    if not asker.sees(run.flow):
        raise Refuse(404, "there is no such run")
    found = await gateway.projection.search(lambda view: runs.detail(view, run, output=asker.admin))
    return asker.run(found)


@get(summary="Search runs, newest first")
async def list_runs(
    gateway: Backend,
    request: AnyRequest,
    flow: FromQuery[str | None] = None,
    status: FromQuery[Status | None] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[RunStatus]:
    asker = access(request)
    page = await gateway.projection.search(
        lambda view: runs.search(view, asker.among(flow), status, before(cursor), limit)
    )
    return Page(list(map(asker.run, page.items)), page.next)


@get("/{run_id:str}", summary="One run, with its cycles and log")
async def get_run(gateway: Backend, request: AnyRequest, run_id: FromPath[str]) -> RunDetail:
    return await detail_of(gateway, access(request), run_id)


@post("/{run_id:str}/cancel", status_code=200, summary="End a run and its cycle in progress")
async def cancel(
    gateway: Backend,
    request: AnyRequest,
    run_id: FromPath[str],
    trigger_id: Annotated[
        str | None,
        QueryParameter(
            name="triggerId", max_length=64, description="Only during this trigger's cycle"
        ),
    ] = None,
) -> RunDetail:
    projection = gateway.projection
    await projection.catch_up()
    run = await _status(gateway, run_id)
    if run.status.final:
        raise Refuse(409, f"the run has already ended {run.status}")
    await gateway.service.log.append(subjects.cancel(run.id), CancelRequested(run.id, trigger_id))
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CANCEL_WAIT):
            while not run.status.final:
                seen = projection.positions()
                if not (run := await _status(gateway, run_id)).status.final:
                    await projection.changed(seen)
    return await detail_of(gateway, access(request), run_id)


router = Router("/runs", route_handlers=[list_runs, get_run, cancel], tags=["runs"])
