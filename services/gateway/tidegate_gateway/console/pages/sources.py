"""Serves the pages of webhooks and topics."""

from typing import Any

from litestar import get
from litestar.params import FromPath

from tidegate.basics.ranges import END
from tidegate.project import templates
from tidegate.replies import TriggerStatus
from tidegate_gateway.api import topics, webhooks
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, named
from tidegate_gateway.console.rendering import ROWS, Page, page
from tidegate_gateway.projection import search
from tidegate_gateway.projection.filters import Filter
from tidegate_gateway.projection.snapshot import Snapshot

_LATEST = 15


def _latest(view: Snapshot, source: str) -> list[TriggerStatus]:
    return search.search(view, [Filter(webhook=source)], END, _LATEST).items


@get("/webhooks")
async def webhook_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    listed = await webhooks.page_of(gateway, request, ROWS, cursor)
    return page(request, "webhooks", webhooks=listed)


@get("/webhooks/{name:str}")
async def webhook_page(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> Page:
    webhook = await webhooks.status_of(gateway, request, name)
    definition = gateway.service.catalog.current.webhooks[name].definition
    latest = await gateway.projection.search(lambda view: _latest(view, name))
    secret = templates.sole_name(definition.token or "")
    return page(
        request,
        "webhook",
        webhook=webhook,
        definition=definition,
        secret=secret,
        triggers=latest,
    )


@get("/topics")
async def topic_list(gateway: Backend, request: AnyRequest, cursor: Cursor = None) -> Page:
    return page(request, "topics", topics=await topics.page_of(gateway, ROWS, cursor))


@get("/topics/{name:str}")
async def topic_page(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> Page:
    def read(view: Snapshot) -> dict[str, Any]:
        topic = named(view.catalog.topics, "topic", name)
        return {
            "topic": topics.status(view, topic),
            "definition": topic.definition,
            "triggers": _latest(view, name),
        }

    return page(request, "topic", **await gateway.projection.search(read))


handlers = [webhook_list, webhook_page, topic_list, topic_page]
