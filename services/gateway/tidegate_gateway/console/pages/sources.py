"""Serves the pages of webhooks and topics."""

from typing import Any

from litestar import get
from litestar.params import FromPath

from tidegate.basics.ranges import END
from tidegate.model.events import AppliedWebhook
from tidegate.project import templates
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api import topics, webhooks
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, access, named
from tidegate_gateway.console.rendering import ROWS, Page, page
from tidegate_gateway.projection import search
from tidegate_gateway.projection.filters import Filter
from tidegate_gateway.projection.snapshot import Snapshot

_LATEST = 15


def _details(view: Snapshot, asker: Access, source: AppliedWebhook) -> dict[str, Any]:
    latest = search.search(view, [Filter(webhook=source.name)], END, _LATEST).items
    definition = source.definition
    return {
        "definition": definition if asker.admin else None,
        "secret": templates.sole_name(definition.token or "") if asker.admin else None,
        "labels": list(definition.labels) if asker.private else [],
        "triggers": list(map(asker.trigger, latest)),
    }


@get("/webhooks")
async def webhook_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    listed = await webhooks.page_of(gateway, request, ROWS, cursor)
    return page(request, "webhooks", webhooks=listed, cursor=cursor)


@get("/webhooks/{name:str}")
async def webhook_page(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> Page:
    webhook = await webhooks.status_of(gateway, request, name)
    details = await gateway.projection.search(
        lambda view: _details(view, access(request), named(view.catalog.addressed, "webhook", name))
    )
    return page(request, "webhook", webhook=webhook, **details)


@get("/topics")
async def topic_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    return page(
        request, "topics", topics=await topics.page_of(gateway, ROWS, cursor), cursor=cursor
    )


@get("/topics/{name:str}")
async def topic_page(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> Page:
    def read(view: Snapshot) -> dict[str, Any]:
        topic = named(view.catalog.topics, "topic", name)
        return {"topic": topics.status(view, topic), **_details(view, access(request), topic)}

    return page(request, "topic", **await gateway.projection.search(read))


handlers = [webhook_list, webhook_page, topic_list, topic_page]
