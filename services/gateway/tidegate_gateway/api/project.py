"""Serves the routes that read and apply the project as a whole."""

import asyncio
from typing import Annotated

from litestar import Router, get, post
from litestar.params import FromQuery, QueryParameter

from tidegate.project import conversion, tokens
from tidegate.project.definitions import Project
from tidegate.replies import Applied
from tidegate_gateway.actions.code_reload import CodeReload
from tidegate_gateway.api import acts
from tidegate_gateway.api.backend import (
    AnyRequest,
    Backend,
    DiscardWaiting,
    json_body,
    takes,
)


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
    return Applied(changes, urls, reload.warnings)


router = Router("/", route_handlers=[get_project, apply], tags=["project"])
