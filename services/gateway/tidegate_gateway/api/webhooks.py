"""Serves the routes that show webhooks with their recent refusals."""

from litestar import Router, get
from litestar.params import FromPath

from tidegate.model.events import AppliedWebhook
from tidegate.replies import Page, WebhookStatus
from tidegate_gateway.api.backend import (
    AnyRequest,
    Backend,
    Cursor,
    Gateway,
    Limit,
    access,
    named,
    page_by_name,
)
from tidegate_gateway.projection.flows import webhook_status
from tidegate_gateway.projection.snapshot import Snapshot


def _base_url(gateway: Gateway, request: AnyRequest) -> str | None:
    return gateway.base_url(request) if access(request).admin else None


async def page_of(
    gateway: Gateway, request: AnyRequest, limit: int, cursor: str | None
) -> Page[WebhookStatus]:
    refusals, base_url = await gateway.refusals.of(), _base_url(gateway, request)

    def read(view: Snapshot) -> Page[WebhookStatus]:
        def status(webhook: AppliedWebhook) -> WebhookStatus:
            return webhook_status(view, webhook, base_url, refusals.get(webhook.id, []))

        return page_by_name(view.catalog.addressed, cursor, limit, status)

    return await gateway.projection.search(read)


async def status_of(gateway: Gateway, request: AnyRequest, name: str) -> WebhookStatus:
    await gateway.projection.catch_up()
    webhook = named(gateway.service.catalog.current.addressed, "webhook", name)
    refusals = (await gateway.refusals.of(webhook.id)).get(webhook.id, [])
    base_url = _base_url(gateway, request)
    return gateway.projection.read(lambda view: webhook_status(view, webhook, base_url, refusals))


@get(summary="List webhooks by name")
async def list_webhooks(
    gateway: Backend, request: AnyRequest, limit: Limit = 100, cursor: Cursor = None
) -> Page[WebhookStatus]:
    return await page_of(gateway, request, limit, cursor)


@get("/{name:str}", summary="One webhook, with its recent refusals")
async def get_webhook(gateway: Backend, request: AnyRequest, name: FromPath[str]) -> WebhookStatus:
    return await status_of(gateway, request, name)


router = Router("/webhooks", route_handlers=[list_webhooks, get_webhook], tags=["webhooks"])
