"""Serves the page that says who did what."""

from litestar import get
from litestar.params import FromQuery

from tidegate.project.definitions import ADMIN
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, access, before
from tidegate_gateway.console.rendering import ROWS, Page, page
from tidegate_gateway.projection import acts


@get("/acts")
async def act_list(
    gateway: Backend,
    request: AnyRequest,
    by: FromQuery[str | None] = None,
    flow: FromQuery[str | None] = None,
    cursor: Cursor = None,
) -> Page:
    found = await gateway.projection.search(
        lambda view: acts.search(view, by, flow, before(cursor), ROWS)
    )
    catalog = gateway.service.catalog.current
    # Who has a token is part of the definitions, so others are offered only those whom they see.
    people = {ADMIN, *catalog.general.users} if access(request).admin else set()
    people.update(act.by for act in found.items)
    return page(request, "acts", acts=found, by=by, flow=flow, cursor=cursor, people=sorted(people))


handlers = [act_list]
