"""Serves the routes that show topics and add events to them."""

from functools import partial
from typing import Annotated

from litestar import Router, get, post
from litestar.params import FromPath, HeaderParameter

from tidegate.model import subjects
from tidegate.model.events import AppliedWebhook
from tidegate.replies import Added, Page, TopicStatus
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, Gateway, Limit, page_by_name
from tidegate_gateway.projection.flows import webhook_status
from tidegate_gateway.projection.snapshot import Snapshot


def status(view: Snapshot, topic: AppliedWebhook) -> TopicStatus:
    queue, subject = webhook_status(view, topic, "", []), subjects.topic(topic.name)
    return TopicStatus(topic.name, subject, queue.flows, queue.awaited_by, queue.waiting)


async def page_of(gateway: Gateway, limit: int, cursor: str | None) -> Page[TopicStatus]:
    return await gateway.projection.search(
        lambda view: page_by_name(view.catalog.topics, cursor, limit, partial(status, view))
    )


@get(summary="List topics by name")
async def list_topics(
    gateway: Backend, limit: Limit = 100, cursor: Cursor = None
) -> Page[TopicStatus]:
    return await page_of(gateway, limit, cursor)


@post("/{name:str}", status_code=200, summary="Add the JSON body to a topic, as an event")
async def add_event(
    gateway: Backend,
    request: AnyRequest,
    name: FromPath[str],
    key: Annotated[
        str | None,
        HeaderParameter(name="Idempotency-Key", description="The event's id, as in ctx.emit"),
    ] = None,
) -> Added:
    return await gateway.topics.add(name, await request.body(), key)


router = Router("/topics", route_handlers=[list_topics, add_event], tags=["topics"])
