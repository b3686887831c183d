"""Puts the queue service together."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

import nats.errors
import structlog
from prometheus_client import Gauge

from tidegate import streams, units
from tidegate.answers import Unavailable
from tidegate.live_catalog import LiveCatalog
from tidegate.log import TIMEOUT, Log
from tidegate.metrics import registry
from tidegate.service import Service
from tidegate_queue import history, idle_webhooks, payloads, removed_flows
from tidegate_queue.stopped_flows import StoppedFlows
from tidegate_queue.stray_objects import StrayObjects

logger = structlog.get_logger()

_last_pass = Gauge(
    "tidegate_policy_pass_timestamp_seconds",
    "When a policy was last applied.",
    ["policy"],
    registry=registry,
)

Policy = Callable[[Log, LiveCatalog, datetime], Awaitable[None]]
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 300
# Fewer failures in a row are what a restart or an election looks like.
_FAILURES_TO_WARN = 10


async def _retention(strays: StrayObjects, log: Log, live: LiveCatalog, now: datetime) -> None:
    # Payloads first: they need what the history says about parked triggers.
    await payloads.run_once(log, live, now)
    await history.run_once(log, live, now)
    await strays.run_once(log, live, now)


async def _dedupe_window(log: Log, live: LiveCatalog, _now: datetime) -> None:
    window = units.seconds(live.current.general.policies.dedupe_window)
    await streams.set_dedupe_window(log.client.jetstream(timeout=TIMEOUT), window)


async def _keep_applying(service: Service, policy: Policy, periods: tuple[str, ...]) -> None:
    """Twice in a tenth of the shortest period, and again when the policies change."""
    applied, last, failures = None, 0.0, 0
    while True:
        policies = service.catalog.current.general.policies
        shortest = min(units.seconds(getattr(policies, name)) for name in periods)
        if policies != applied or time.monotonic() - last >= min(shortest / 20, _LONGEST_PAUSE):
            try:
                last, applied = time.monotonic(), None
                await policy(service.log, service.catalog, datetime.now(UTC))
                applied, failures = policies, 0
                _last_pass.labels(periods[0]).set_to_current_time()
            except (Unavailable, nats.errors.Error) as error:
                failures += 1
                if failures == _FAILURES_TO_WARN:
                    logger.warning("policy_keeps_failing", policy=periods[0], error=str(error))
                else:
                    logger.debug("policy_put_off", error=str(error))
        await asyncio.sleep(_SHORTEST_PAUSE)


async def work(service: Service) -> None:
    service.when_ready(StoppedFlows(service.log, service.catalog).run_forever)
    service.when_ready(partial(removed_flows.watch, service.log, service.catalog))
    policies: dict[Policy, tuple[str, ...]] = {
        partial(_retention, StrayObjects()): ("payload_retention", "history_retention"),
        idle_webhooks.run_once: ("unattached", "inactive", "delete_after"),
        _dedupe_window: ("dedupe_window",),
    }
    for policy, periods in policies.items():
        service.when_ready(partial(_keep_applying, service, policy, periods))
    await service.stopping.wait()
