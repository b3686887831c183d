"""Routes for the project as a whole."""

import asyncio
from typing import Annotated

from litestar import Router, get, post
from litestar.params import FromQuery, QueryParameter

from tidegate import shapes, tokens
from tidegate.definitions import Project
from tidegate.replies import Applied
from tidegate_gateway.api.backend import AnyRequest, Backend, DiscardWaiting, json_body, takes


@get("/project", summary="Every definition, as it is in force")
async def get_project(gateway: Backend) -> Project:
    return (await gateway.service.catalog.catch_up()).project


@post(
    "/apply",
    status_code=200,
    summary="Apply a project file, all or nothing",
    operation_class=takes("Project"),
)
async def apply(
    gateway: Backend,
    request: AnyRequest,
    force: FromQuery[bool] = False,
    discard_waiting: DiscardWaiting = False,
    dry_run: Annotated[bool, QueryParameter(name="dryRun")] = False,
) -> Applied:
    file = await asyncio.to_thread(shapes.convert, await json_body(request), Project, camel=True)
    changes = await gateway.applier.apply_file(
        tokens.seal_project(file), force=force, discard_waiting=discard_waiting, dry_run=dry_run
    )
    touched, base_url = {change.key for change in changes}, gateway.base_url(request)
    webhooks = () if dry_run else gateway.service.catalog.current.webhooks.values()
    urls = {w.name: w.url(base_url) for w in webhooks if f"webhooks.{w.name}" in touched}
    return Applied(changes, urls)


router = Router("/", route_handlers=[get_project, apply], tags=["project"])
