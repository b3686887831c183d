"""Serves the routes that search triggers, show one with its log or payload, and retry one."""

import asyncio
import contextlib
from typing import Annotated

from litestar import Response, Router, get, post
from litestar.di import NamedDependency, Provide
from litestar.params import FromPath, FromQuery, QueryParameter, SkipValidation
from litestar.response import Stream

from tidegate.model.events import TriggerReceived
from tidegate.replies import Cause, Page, StoredRequest, TriggerDetail, TriggerStatus
from tidegate.store.objects import Objects
from tidegate.store.troubles import RETRY_PAUSE
from tidegate_gateway.access import rules
from tidegate_gateway.access.roles import Access
from tidegate_gateway.actions import retries
from tidegate_gateway.actions.finding import Finder
from tidegate_gateway.actions.replays import stored_trigger
from tidegate_gateway.api import acts
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, Gateway, Limit, access, before
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import causes, logs, losses, search, triggers
from tidegate_gateway.projection.filters import Asked, Filter
from tidegate_gateway.projection.reader import Behind

MAX_WAIT = 60
_BYTES = "application/octet-stream"
Time = Annotated[
    str | None, QueryParameter(description="ISO 8601; in the project's zone if it has no offset")
]


async def asked_in_query(
    flow: FromQuery[str | None] = None,
    webhook: FromQuery[str | None] = None,
    topic: FromQuery[str | None] = None,
    status: FromQuery[str | None] = None,
    parked: FromQuery[bool | None] = None,
    held: FromQuery[bool | None] = None,
    since: Time = None,
    until: Time = None,
    label: Annotated[list[str] | None, QueryParameter(description="NAME:VALUE")] = None,
    q: Annotated[str | None, QueryParameter(description="Text in a body or an error")] = None,
    cause: Annotated[str | None, QueryParameter(description="Of a group of failures")] = None,
) -> Asked:
    return Asked(flow, webhook, topic, status, parked, held, since, until, label, q, cause)


InQuery = NamedDependency[SkipValidation[Asked]]
FILTERED = {"asked": Provide(asked_in_query)}


def filter_of(gateway: Gateway, asker: Access, asked: Asked) -> Filter:
    if asked.is_private:
        rules.check_private(asker, "a search by label, text or cause")
    return asked.parsed(gateway.service.catalog.current.timezone)


async def page_of(
    gateway: Gateway,
    asker: Access,
    wanted: Filter,
    text: str | None,
    limit: int,
    cursor: str | None,
) -> Page[TriggerStatus]:
    if text:
        finder = Finder(gateway.service.log, gateway.projection)
        return await finder.page(wanted, text, before(cursor), limit)
    flows = asker.among(wanted.flow)
    any_of = [wanted] if flows is None else [wanted._replace(flow=name) for name in flows]
    page = await gateway.projection.search(
        lambda view: search.search(view, any_of, before(cursor), limit)
    )
    return Page(list(filter(None, map(asker.trigger, page.items))), page.next)


@get("/triggers", summary="Search triggers, newest first", dependencies=FILTERED)
async def list_triggers(
    gateway: Backend, request: AnyRequest, asked: InQuery, limit: Limit = 100, cursor: Cursor = None
) -> Page[TriggerStatus]:
    asker = access(request)
    return await page_of(gateway, asker, filter_of(gateway, asker, asked), asked.q, limit, cursor)


@get("/failures", summary="Parked, held and retrying triggers, grouped by cause")
async def list_failures(gateway: Backend, flow: FromQuery[str | None] = None) -> Page[Cause]:
    return Page(await gateway.projection.search(lambda view: causes.open_ones(view, flow)), None)


async def detail_of(
    gateway: Gateway, asker: Access, trigger_id: str, lines: int = logs.MAX_LINES
) -> TriggerDetail:
    output = lines if asker.private else 0
    found = await gateway.projection.find(
        lambda view: triggers.detail(view, triggers.whole_id(view, trigger_id), output)
    )
    if found is None and gateway.projection.read(lambda view: losses.is_lost(view, trigger_id)):
        raise HttpError(410, "this trigger was lost when the broker's store was damaged")
    if (trigger := found and asker.trigger(found)) is None:
        raise HttpError(404, triggers.UNKNOWN)
    if asker.flows is not None:
        trigger.log = [line for line in trigger.log if line.flow is None or asker.sees(line.flow)]
    return trigger


@get("/triggers/{trigger_id:str}", summary="One trigger, with its log")
async def get_trigger(
    gateway: Backend,
    request: AnyRequest,
    trigger_id: FromPath[str],
    wait: Annotated[
        float,
        QueryParameter(ge=0, description="Seconds to wait until it is final or needs an operator"),
    ] = 0,
) -> TriggerDetail:
    if wait:
        await _until_at_rest(gateway, access(request), trigger_id, min(wait, MAX_WAIT))
    return await detail_of(gateway, access(request), trigger_id)


async def _until_at_rest(gateway: Gateway, asker: Access, trigger_id: str, seconds: float) -> None:
    """Checks on the event loop at each change of the projection, so it skips the steps' output."""
    projection, final = gateway.projection, False
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not gateway.service.stopping.is_set():
                seen = projection.positions()
                try:
                    trigger = await detail_of(gateway, asker, trigger_id, lines=0)
                except Behind:
                    # The caller has asked to wait, and an election among brokers soon passes.
                    await asyncio.sleep(RETRY_PAUSE)
                    continue
                final = trigger.status.final
                if trigger.at_rest:
                    break
                await projection.changed(seen)
    if not final:
        # The catalog can know of a stop before the projection knows its error.
        await projection.catch_up()


@post(
    "/triggers/{trigger_id:str}/retry", status_code=200, summary="Try a held or waiting trigger now"
)
async def retry(
    gateway: Backend,
    request: AnyRequest,
    trigger_id: FromPath[str],
    flow: Annotated[str | None, QueryParameter(description="Only in this flow")] = None,
) -> TriggerDetail:
    trigger_id = await gateway.projection.search(lambda view: triggers.whole_id(view, trigger_id))
    await retries.request(gateway.service.catalog, gateway.projection, trigger_id, flow)
    acts.describe(request, flow=flow, trigger_ids=[trigger_id])
    return await detail_of(gateway, access(request), trigger_id)


async def payload_of(gateway: Gateway, trigger_id: str) -> TriggerReceived:
    where = await gateway.projection.find(lambda view: triggers.whereabouts(view, trigger_id))
    if where is None:
        raise HttpError(404, triggers.UNKNOWN)
    return await stored_trigger(gateway.service.log, where)


@get(
    "/triggers/{trigger_id:str}/payload", summary="The exact body, as a download", media_type=_BYTES
)
async def get_payload(gateway: Backend, trigger_id: FromPath[str]) -> Response[bytes]:
    event = await payload_of(gateway, trigger_id)
    # The sender's own content type is never used, because a browser might render the body.
    headers = {"Content-Disposition": f'attachment; filename="{event.trigger_id}"'}
    if event.object is None:
        return Response(event.body, media_type=_BYTES, headers=headers)
    chunks = await Objects(gateway.service.log).open(event.object)
    headers["Content-Length"] = str(event.size)
    return Stream(chunks, media_type=_BYTES, headers=headers)  # type: ignore[return-value]


@get("/triggers/{trigger_id:str}/request", summary="The method, headers and query, as stored")
async def get_request(gateway: Backend, trigger_id: FromPath[str]) -> StoredRequest:
    whole_id = await gateway.projection.search(lambda view: triggers.whole_id(view, trigger_id))
    one = await payload_of(gateway, whole_id)
    sent = (one.method, one.headers, one.query)
    return StoredRequest(one.trigger_id, one.kind, *sent, one.received_at, one.due_at)


router = Router(
    "/",
    route_handlers=[list_triggers, list_failures, get_trigger, retry, get_payload, get_request],
    tags=["triggers"],
)
