"""Holds each request to its route's rule, records the acts of people, and lists them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import structlog
from litestar import Router, get
from litestar.params import FromQuery
from litestar.types import Message, Scope

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.model.events import Acted
from tidegate.replies import Act, Page
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate_gateway.access import rules
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, Limit, before
from tidegate_gateway.projection import acts

_IDS_PER_EVENT = 10_000
_LONGEST_TARGET = 500


class _Details(NamedTuple):
    flow: str | None = None
    target: str | None = None
    trigger_ids: Sequence[str] = ()


def _route(scope: dict[str, Any]) -> str:
    method = "GET" if scope["method"] == "HEAD" else scope["method"]
    return f"{method} {scope['path_template'].rstrip('/') or '/'}"


async def guard(connection: Any, _handler: object) -> None:
    """A route that is open to all has no caller."""
    if (asker := connection.scope.get("access")) and connection.scope["method"] != "OPTIONS":
        rules.check(asker, _route(connection.scope))


def describe(
    request: AnyRequest,
    *,
    flow: str | None = None,
    target: str | None = None,
    trigger_ids: Sequence[str] = (),
    stands: bool = False,
) -> None:
    """Says what the request was done to, where its path does not. With nothing, it is no act.

    With `stands`, it has been done even if the answer is an error.
    """
    details = _Details(flow, target and target[:_LONGEST_TARGET], trigger_ids)
    cast(dict[str, Any], request.scope).update(act=details, act_stands=stands)


def _from_path(scope: dict[str, Any]) -> _Details:
    name = scope["path_params"].get("name")
    if scope["path"].startswith("/api/flows/"):
        return _Details(flow=name)
    return _Details(target=name and f"webhook {name}")


async def record(log: Log, message: Message, given: Scope) -> None:
    """Call it before each message of a response, so that an act is stored before its answer."""
    scope = cast(dict[str, Any], given)
    if message["type"] != "http.response.start":
        return
    if message["status"] >= 300 and not scope.get("act_stands"):
        return
    rule = rules.RULES.get(_route(scope)) if scope.get("access") else None
    if not (rule and rule.action and any(details := scope.get("act") or _from_path(scope))):
        return
    flow, target, ids = details
    try:
        for start in range(0, len(ids) or 1, _IDS_PER_EVENT):
            some = list(ids[start : start + _IDS_PER_EVENT])
            act = Acted(scope["access"].name, rule.action, wall_clock.now(), flow, target, some)
            await log.append(subjects.ACTS, act)
    except Unavailable as error:
        # The act itself is stored, so an error now would have it done twice.
        facts = {"by": scope["access"].name, "action": rule.action, "flow": flow, "target": target}
        structlog.get_logger().warning("act_not_recorded", **facts, cause=str(error))


@get("/acts", summary="What people have done, newest first")
async def list_acts(
    gateway: Backend,
    by: FromQuery[str | None] = None,
    flow: FromQuery[str | None] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[Act]:
    return await gateway.projection.search(
        lambda view: acts.search(view, by, flow, before(cursor), limit)
    )


router = Router("/", route_handlers=[list_acts], tags=["acts"])
