"""Serves the routes that read and apply the project as a whole."""

import asyncio
import contextlib
from functools import partial
from typing import Annotated

from litestar import Router, get, post
from litestar.params import FromQuery, QueryParameter

from tidegate.model.catalog import Catalog
from tidegate.model.changes import renamed_steps
from tidegate.model.events import AppliedFlow
from tidegate.project import conversion, tokens
from tidegate.project.definitions import Project
from tidegate.replies import Applied
from tidegate_gateway.actions.code_reload import CodeReload
from tidegate_gateway.api import acts
from tidegate_gateway.api.backend import (
    AnyRequest,
    Backend,
    DiscardWaiting,
    Gateway,
    json_body,
    takes,
)
from tidegate_gateway.projection import backlogs, unfinished
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.snapshot import Snapshot


@get("/project", summary="Every definition, as it is in force")
async def get_project(gateway: Backend) -> Project:
    return (await gateway.service.catalog.catch_up()).project


@post(
    "/apply",
    status_code=200,
    summary="Apply a project file, all or nothing",
    operation_class=takes(Project),
)
async def apply(
    gateway: Backend,
    request: AnyRequest,
    force: FromQuery[bool] = False,
    discard_waiting: DiscardWaiting = False,
    dry_run: Annotated[bool, QueryParameter(name="dryRun")] = False,
    code: Annotated[
        str | None, QueryParameter(description="The digest of the Python code that goes with it")
    ] = None,
) -> Applied:
    given = await json_body(request)
    file = await asyncio.to_thread(conversion.convert, given, Project, camel=True)
    before = await gateway.service.catalog.catch_up()
    reload = CodeReload(gateway.service.log, code, force=force)
    changes = await gateway.applier.apply_file(
        tokens.seal_project(file),
        # A dry run that names no code asks only about the definitions, and stays quick.
        reload.try_imports if code or not dry_run else None,
        force=force,
        discard_waiting=discard_waiting,
        dry_run=dry_run,
    )
    touched, base_url = {change.key for change in changes}, gateway.base_url(request)
    catalog = gateway.service.catalog.current
    every: dict[str, str | None] = {f"flows.{n}": f.url(base_url) for n, f in catalog.flows.items()}
    every |= {f"webhooks.{name}": hook.url(base_url) for name, hook in catalog.addressed.items()}
    urls = {key: url for key, url in every.items() if url and key in touched and not dry_run}
    if not dry_run:
        acts.describe(request, target=", ".join(sorted(touched)))
        await reload.confirm(catalog.revision)
    return Applied(changes, urls, [*reload.warnings, *_repeats(gateway, before, file, touched)])


def _repeats(gateway: Gateway, before: Catalog, file: Project, touched: set[str]) -> list[str]:
    """Warns of steps that triggers with a journal will do again, if they have only been renamed."""

    def at_risk(view: Snapshot, flow: AppliedFlow) -> int:
        unfinished_keys = len(unfinished.held(view, flow)) + unfinished.retrying(view, flow)
        return (
            unfinished_keys
            + backlogs.parked(view).get(flow.name, 0)
            + bool(view.why_inactive(flow))
        )

    warnings = []
    for name, flow in before.flows.items():
        if (
            f"flows.{name}" in touched
            and name in file.flows
            and (gone := renamed_steps(flow.definition, file.flows[name]))
        ):
            with contextlib.suppress(Behind):
                if gateway.projection.read(partial(at_risk, flow=flow)):
                    warnings.append(
                        f'flow "{name}" no longer has the step "{gone[0]}", which its failed '
                        "triggers may have done; if a new step is the same one, give it "
                        f'name = "{gone[0]}", or they will do it again'
                    )
    return warnings


router = Router("/", route_handlers=[get_project, apply], tags=["project"])
