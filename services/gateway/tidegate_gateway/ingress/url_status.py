"""Serves `action=status`, which tells the caller of a URL trigger how its run is doing."""

import msgspec

from tidegate.basics.statuses import Status
from tidegate.model.events import AppliedFlow
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import triggers
from tidegate_gateway.projection.reader import Behind, Projection

EXCERPT_LINES = 100
# Synesty's clients poll until they see SUCCESS, WARNING or ERROR, and know no other ending.
_AS_ERROR = (Status.SKIPPED, Status.ERROR_SKIP, Status.CANCELLED)


async def answer(
    projection: Projection, flow: AppliedFlow, run_id: str | None, trusted: bool
) -> bytes:
    """Shows output and result only to `trusted` callers, as redirects hand the id to browsers."""
    if not run_id:
        raise HttpError(400, "runId: is missing from the query")
    try:
        trigger = await projection.find(
            lambda view: triggers.detail(view, run_id, EXCERPT_LINES if trusted else 0, flow.id)
        )
    except Behind as error:
        raise HttpError(503, str(error)) from None
    if trigger is None:
        raise HttpError(404, "this flow has no such runId")
    log = [{"time": e.time, "level": e.level, "message": e.message} for e in trigger.log]
    status = Status.ERROR if trigger.status in _AS_ERROR else trigger.status
    polled = {"runId": trigger.id, "status": status, "log": log[-EXCERPT_LINES:]}
    has_result = trusted and trigger.result is not None
    return msgspec.json.encode(polled | {"result": trigger.result} if has_result else polled)
