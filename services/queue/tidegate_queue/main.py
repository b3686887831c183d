"""Puts the queue service together."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from prometheus_client import Gauge

from tidegate.basics import units
from tidegate.service.life_cycle import Service
from tidegate.service.metrics import registry
from tidegate.store import streams
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.troubles import persist
from tidegate_queue import history, idle_webhooks, old_discards, payloads, removed_flows
from tidegate_queue.stopped_flows import StoppedFlows
from tidegate_queue.stray_objects import StrayObjects

_last_pass = Gauge(
    "tidegate_policy_pass_timestamp_seconds",
    "When a policy was last applied.",
    ["policy"],
    registry=registry,
)

Policy = Callable[[Log, LiveCatalog, datetime], Awaitable[None]]
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 300


async def _retention(strays: StrayObjects, log: Log, live: LiveCatalog, now: datetime) -> None:
    # Payloads first: they need what the history says about parked triggers.
    await payloads.run_once(log, live, now)
    await history.run_once(log, live, now)
    await strays.run_once(log, live, now)


async def _keep_dedupe_window(service: Service) -> None:
    """It follows the webhooks too, since their senders set its default."""
    seen, log = None, service.log

    async def apply() -> None:
        window = service.catalog.current.project.dedupe_window
        await streams.set_dedupe_window(log, window)

    while True:
        catalog = service.catalog.current
        if seen != (catalog.general, catalog.webhooks):
            seen = (catalog.general, catalog.webhooks)
            await persist("apply the policy dedupe_window", apply)
        await asyncio.sleep(_SHORTEST_PAUSE)


async def _keep_applying(service: Service, policy: Policy, periods: tuple[str, ...]) -> None:
    """Twice in a tenth of the shortest period, and again when the policies change."""
    applied, last = None, 0.0

    async def apply() -> None:
        await policy(service.log, service.catalog, datetime.now(UTC))

    while True:
        policies = service.catalog.current.general.policies
        shortest = min(units.seconds(getattr(policies, name)) for name in periods)
        if policies != applied or time.monotonic() - last >= min(shortest / 20, _LONGEST_PAUSE):
            last, applied = time.monotonic(), policies
            await persist(f"apply the policy {periods[0]}", apply)
            _last_pass.labels(periods[0]).set_to_current_time()
        await asyncio.sleep(_SHORTEST_PAUSE)


def set_up(service: Service) -> None:
    service.when_ready(StoppedFlows(service.log, service.catalog).run_forever)
    service.when_ready(partial(removed_flows.watch, service.log, service.catalog))
    service.when_ready(partial(_keep_dedupe_window, service))
    service.when_ready(partial(old_discards.forget_forever, service.log, service.catalog))
    service.when_ready(service.catalog.save_forever)
    policies: dict[Policy, tuple[str, ...]] = {
        partial(_retention, StrayObjects()): ("payload_retention", "history_retention"),
        idle_webhooks.run_once: ("unattached", "inactive", "delete_after"),
    }
    for policy, periods in policies.items():
        service.when_ready(partial(_keep_applying, service, policy, periods))
