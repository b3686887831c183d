"""Routes for webhooks."""

from litestar import Router, get
from litestar.params import FromPath

from tidegate.events import AppliedWebhook
from tidegate.replies import Page, WebhookStatus
from tidegate_gateway.api.backend import (
    AnyRequest,
    Backend,
    Cursor,
    Gateway,
    Limit,
    named,
    page_by_name,
)
from tidegate_gateway.projection.flows import webhook_status
from tidegate_gateway.projection.snapshot import Snapshot


def _status(
    gateway: Gateway, request: AnyRequest, view: Snapshot, webhook: AppliedWebhook
) -> WebhookStatus:
    refusals = gateway.refusals.of(webhook.id)
    return webhook_status(view, webhook, gateway.base_url(request), refusals)


@get(summary="List webhooks by name")
async def list_webhooks(
    gateway: Backend, request: AnyRequest, limit: Limit = 100, cursor: Cursor = None
) -> Page[WebhookStatus]:
    return await gateway.projection.search(
        lambda view: page_by_name(
            view.catalog.webhooks, cursor, limit, lambda w: _status(gateway, request, view, w)
        )
    )


@get("/{name:str}", summary="One webhook, with its recent refusals")
async def get_webhook(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> WebhookStatus:
    return await gateway.projection.search(
        lambda view: _status(gateway, request, view, named(view.catalog.webhooks, "webhook", name))
    )


router = Router("/webhooks", route_handlers=[list_webhooks, get_webhook], tags=["webhooks"])
