"""Serves the routes that search, show and cancel runs."""

import asyncio
import contextlib
from typing import Annotated

from litestar import Router, get, post
from litestar.params import FromPath, FromQuery, QueryParameter

from tidegate.basics.statuses import Status
from tidegate.model import subjects
from tidegate.model.events import CancelRequested
from tidegate.replies import Page, RunDetail, RunStatus
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api import acts
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, Gateway, Limit, access, before
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import runs
from tidegate_gateway.projection.filters import status_named
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.snapshot import Snapshot

_CANCEL_WAIT = 5


async def _status(gateway: Gateway, run_id: str) -> RunStatus:
    run = await gateway.projection.find(lambda view: runs.status(view, run_id))
    if run is None:
        raise HttpError(404, "there is no such run")
    return run


async def detail_of(gateway: Gateway, asker: Access, run_id: str) -> RunDetail:
    run = await _status(gateway, run_id)
    if not asker.sees(run.flow):
        raise HttpError(404, "there is no such run")
    found = await gateway.projection.search(
        lambda view: runs.detail(view, run, output=asker.private)
    )
    return asker.run(found)


@get(summary="Search runs, newest first")
async def list_runs(
    gateway: Backend,
    request: AnyRequest,
    flow: FromQuery[str | None] = None,
    status: FromQuery[str | None] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[RunStatus]:
    asker = access(request)
    page = await gateway.projection.search(
        lambda view: runs.search(
            view, asker.among(flow), status_named(status), before(cursor), limit
        )
    )
    return Page(list(map(asker.run, page.items)), page.next)


@get("/{run_id:str}", summary="One run, with its cycles and log")
async def get_run(gateway: Backend, request: AnyRequest, run_id: FromPath[str]) -> RunDetail:
    return await detail_of(gateway, access(request), run_id)


def _ending(view: Snapshot, run_id: str, trigger_id: str | None) -> tuple[str, Status] | None:
    """Returns how the trigger's cycle or else the run has ended, or None while both go on."""
    if trigger_id and (outcome := runs.outcome(view, run_id, trigger_id)):
        return "cycle", outcome
    run = runs.status(view, run_id)
    return ("run", run.status) if run and run.status.final else None


def _check_in_progress(view: Snapshot, run_id: str, trigger_id: str | None) -> None:
    if ending := _ending(view, run_id, trigger_id):
        what, status = ending
        raise HttpError(409, f"the {what} has already ended {status}; nothing was cancelled")
    if trigger_id and trigger_id not in runs.in_progress(view, run_id):
        raise HttpError(409, "the run is not at that trigger; nothing was cancelled")


def _check_cancelled(ending: tuple[str, Status], trigger_id: str | None) -> None:
    what, status = ending
    # A crash also ends a run CANCELLED, but sends its trigger back into the queue.
    if status is not Status.CANCELLED or (trigger_id and what == "run"):
        raise HttpError(409, f"the {what} ended {status} before the request to cancel took effect")


@post("/{run_id:str}/cancel", status_code=200, summary="End a run and its cycles in progress")
async def cancel(
    gateway: Backend,
    request: AnyRequest,
    run_id: FromPath[str],
    trigger_id: Annotated[
        str | None,
        QueryParameter(name="triggerId", max_length=64, description="Only this trigger's cycle"),
    ] = None,
) -> RunDetail:
    projection = gateway.projection
    if not await projection.catch_up(_CANCEL_WAIT):
        raise Behind
    run = await _status(gateway, run_id)
    projection.read(lambda view: _check_in_progress(view, run_id, trigger_id))
    cut = [trigger_id] if trigger_id else projection.read(lambda v: runs.in_progress(v, run_id))
    await gateway.service.log.append(subjects.cancel(run.id), CancelRequested(run.id, trigger_id))
    acts.describe(request, flow=run.flow, target=f"run {run.id}", trigger_ids=cut)
    # If the runner is slow, the request stays in force and the reply shows the run as RUNNING.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CANCEL_WAIT):
            seen = projection.positions()
            while not (ending := projection.read(lambda view: _ending(view, run_id, trigger_id))):
                await projection.changed(seen)
                seen = projection.positions()
        _check_cancelled(ending, trigger_id)
    return await detail_of(gateway, access(request), run_id)


router = Router("/runs", route_handlers=[list_runs, get_run, cancel], tags=["runs"])
