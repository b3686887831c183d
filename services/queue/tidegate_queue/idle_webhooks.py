"""Deactivates webhooks that nothing takes from, and later deletes the empty ones."""

from datetime import datetime, timedelta
from functools import partial

import structlog

from tidegate.basics import units
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedWebhook, WebhookDeactivated, WebhookDeleted
from tidegate.store import waiting
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log

logger = structlog.get_logger()


def decide(
    catalog: Catalog, webhook: AppliedWebhook, now: datetime
) -> WebhookDeactivated | WebhookDeleted | None:
    policies, flows = catalog.general.policies, catalog.attached(webhook)

    def for_as_long(since: datetime | None, period: str) -> bool:
        return since is not None and now - since >= timedelta(seconds=units.seconds(period))

    if closed := catalog.closed.get(webhook.id):
        due = not flows and for_as_long(closed.deactivated_at, policies.delete_after)
        return WebhookDeleted(webhook.name, webhook.id) if due else None
    if for_as_long(webhook.unattached_at, policies.unattached):
        reason = f"no flow has been attached for {policies.unattached}"
    elif (
        flows
        and webhook.name not in catalog.retained
        and all(for_as_long(catalog.switch(f).off_since, policies.inactive) for f in flows)
    ):
        reason = f"all its flows have been inactive for {policies.inactive}"
    else:
        return None
    return WebhookDeactivated(webhook.name, webhook.id, reason, now)


async def run_once(log: Log, live: LiveCatalog, now: datetime) -> None:
    async def act(name: str, catalog: Catalog) -> WebhookDeactivated | WebhookDeleted | None:
        webhook = catalog.webhooks.get(name)
        if webhook is None or (event := decide(catalog, webhook, now)) is None:
            return None
        if isinstance(event, WebhookDeleted) and await _holds_any(log, catalog, webhook):
            return None
        logger.warning("webhook_policy", webhook=name, applied=type(event).__name__)
        return event

    seen = live.current
    for name in [name for name, webhook in seen.webhooks.items() if decide(seen, webhook, now)]:
        await live.change(partial(act, name))


async def _holds_any(log: Log, catalog: Catalog, webhook: AppliedWebhook) -> bool:
    for queue in catalog.webhook_queues(webhook):
        if await waiting.first_within(log, queue, catalog.unclaimed(webhook, queue)):
            return True
    return False
