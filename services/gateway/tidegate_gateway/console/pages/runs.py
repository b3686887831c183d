"""Serves a run's page."""

from typing import Any

from litestar import get
from litestar.params import FromPath, FromQuery

from tidegate_gateway.api.backend import AnyRequest, Backend, access
from tidegate_gateway.console.pages.search import to_whole_id
from tidegate_gateway.console.rendering import Page, page
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import cycles, runs
from tidegate_gateway.projection.snapshot import Snapshot


@get("/runs/{run_id:str}")
async def run_page(
    gateway: Backend,
    request: AnyRequest,
    run_id: FromPath[str],
    trigger: FromQuery[str | None] = None,
) -> Page:
    """The page opens at the cycle of `trigger`."""
    if onward := await to_whole_id(gateway, "runs", run_id):
        return onward
    if (known := await gateway.projection.find(lambda view: runs.status(view, run_id))) is None:
        raise HttpError(404, "there is no such run")

    def read(view: Snapshot) -> dict[str, Any]:
        run = access(request).run(runs.status(view, run_id) or known)
        return {"run": run, "cycles": cycles.of_run(view, run_id)}

    return page(request, "run", chosen=trigger, **await gateway.projection.search(read))


handlers = [run_page]
