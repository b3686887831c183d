"""Starts the queue service's jobs, and repeats each policy at its own pace."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial

from prometheus_client import Gauge

from tidegate.basics import units, wall_clock
from tidegate.model import subjects
from tidegate.service.life_cycle import Service
from tidegate.service.metrics import registry
from tidegate.store import streams
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.open_pauses import OpenPauses
from tidegate.store.requester import Message
from tidegate.store.signals import LaneFailed
from tidegate.store.states import States
from tidegate.store.troubles import persist
from tidegate_queue import (
    erasures,
    history,
    idle_webhooks,
    journals,
    old_discards,
    outboxes,
    payloads,
    removed_flows,
    states,
)
from tidegate_queue.relay import Relay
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


async def _retention(
    paused: OpenPauses,
    folded: States,
    strays: list[StrayObjects],
    log: Log,
    live: LiveCatalog,
    now: datetime,
) -> None:
    # Payloads go first, because purging them needs what the history says about parked triggers.
    await payloads.run_once(log, live, now)
    await journals.run_once(log, live, paused, now)
    await outboxes.run_once(log, live, now)
    await states.run_once(log, live, folded, now)
    # The purge of old history must not take a request that has yet to be carried out.
    await erasures.carry_out(log, live)
    await history.run_once(log, live, now)
    for bucket in strays:
        await bucket.run_once(log, live, now)


async def _keep_dedupe_window(log: Log, live: LiveCatalog) -> None:
    """Keeps the stream's dedupe window current. Its default depends on the webhooks' senders."""
    seen = None

    async def apply() -> None:
        await streams.set_dedupe_window(log, live.current.dedupe_window)

    while True:
        catalog = live.current
        if seen != (catalog.general, catalog.webhooks):
            seen = (catalog.general, catalog.webhooks)
            await persist("apply the policy dedupe_window", apply)
        await asyncio.sleep(_SHORTEST_PAUSE)


async def _keep_applying(log: Log, live: LiveCatalog, policy: Policy, *periods: str) -> None:
    """Applies a policy 20 times in its shortest period, and whenever the policies change."""
    applied, last, doing = None, 0.0, f"apply the policy {periods[0]}"
    while True:
        policies = live.current.general.policies
        shortest = min(units.seconds(getattr(policies, name)) for name in periods)
        if policies != applied or time.monotonic() - last >= min(shortest / 20, _LONGEST_PAUSE):
            last, applied = time.monotonic(), policies
            await persist(doing, lambda: policy(log, live, wall_clock.now()))
            _last_pass.labels(periods[0]).set_to_current_time()
        await asyncio.sleep(_SHORTEST_PAUSE)


def set_up(service: Service) -> None:
    log, live = service.log, service.catalog
    stopped, relay = StoppedFlows(log, live), Relay(service)
    service.on_signal(
        subjects.stored(streams.RUNS, subjects.outbox("*")),
        Message,
        relay.on_stored,
        queue="relays",
    )
    service.when_ready(relay.sweep_forever)
    eraser = erasures.Erasures(service)
    service.on_signal(subjects.stored(streams.RUNS, subjects.ERASED), Message, eraser.on_stored)
    service.when_ready(eraser.run_forever)
    service.on_signal(subjects.FAILED, LaneFailed, stopped.on_signal)
    service.when_ready(stopped.run_forever)
    for job in (removed_flows.watch, _keep_dedupe_window, old_discards.forget_forever):
        service.when_ready(partial(job, log, live))
    service.when_ready(live.save_forever)
    paused = OpenPauses(log, service.settings.folder("pauses"))
    folded = States(log, service.settings.folder("states"), "queue")
    strays = [StrayObjects(bucket, paused) for bucket in streams.BODY_BUCKETS]
    retention, idle = partial(_retention, paused, folded, strays), idle_webhooks.run_once
    keep_applying = partial(_keep_applying, log, live)
    service.when_ready(partial(keep_applying, retention, "payload_retention", "history_retention"))
    service.when_ready(partial(keep_applying, idle, "unattached", "inactive", "delete_after"))
