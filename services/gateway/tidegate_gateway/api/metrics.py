"""Serves `/metrics`, which covers every process of the installation in one scrape."""

import asyncio
import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterable, Mapping

from litestar import Response, get
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from tidegate.service import metrics
from tidegate.service.metrics import Report
from tidegate.service.settings import SERVICES
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate_gateway.api.backend import Backend
from tidegate_gateway.monitoring import outboxes, process_reports
from tidegate_gateway.monitoring.topic_counts import TopicCounts
from tidegate_gateway.projection import backlogs
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.snapshot import Snapshot

_topic_counts = TopicCounts()


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"tidegate_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _of_flows(view: Snapshot) -> list[Metric]:
    found, parked = backlogs.of_all(view).items(), backlogs.parked(view)
    waiting = {name: backlog.waiting for name, backlog in found}
    oldest = {name: backlog.oldest_seconds for name, backlog in found}
    active = {name: not backlog.inactive_because for name, backlog in found}
    return [
        _gauge("backlog", "Waiting triggers.", "flow", waiting),
        _gauge("oldest_waiting_seconds", "The age of the oldest.", "flow", oldest),
        _gauge("flow_active", "0 if it is stopped.", "flow", active),
        _gauge("parked", "Parked triggers.", "flow", {n: parked.get(n, 0) for n, _ in found}),
        _gauge("paused", "Triggers in a sleep or a wait_for.", "flow", backlogs.paused(view)),
        _gauge("cycles_in_progress", "Running now.", "flow", {n: b.running for n, b in found}),
        _gauge("held_keys", "They wait for an operator.", "flow", {n: b.held for n, b in found}),
        _gauge("retrying_keys", "They are retried.", "flow", {n: b.retrying for n, b in found}),
    ]


def _of_topics(view: Snapshot) -> Metric:
    # Gateways that share a port began to count at different times, so each has its own series.
    labels = ["topic", "process"]
    family = CounterMetricFamily("tidegate_topic_events", "Added events.", labels=labels)
    for name, count in _topic_counts.of_all(view).items():
        family.add_metric([name, metrics.process()], count)
    return family


def _of_outboxes(found: Mapping[str, outboxes.Waiting]) -> list[Metric]:
    events = {name: waiting.events for name, waiting in found.items()}
    oldest = {name: waiting.oldest_seconds for name, waiting in found.items()}
    return [
        _gauge("outbox_events", "Emitted, and not yet in their topics.", "flow", events),
        _gauge("outbox_oldest_seconds", "The age of the oldest.", "flow", oldest),
    ]


def _of_processes(reports: list[Report]) -> list[Metric]:
    families: dict[str, Metric] = {}
    for report in reports:
        for family in text_string_to_metric_families(report.text):
            empty = Metric(family.name, family.documentation, family.type)
            families.setdefault(family.name, empty).samples += [
                s._replace(labels=s.labels | {"process": report.process}) for s in family.samples
            ]
    running = dict.fromkeys(SERVICES, 0) | Counter(report.service for report in reports)
    return [*families.values(), _gauge("processes", "Running replicas.", "service", running)]


async def store_use(log: Log) -> dict[str, float]:
    """Returns how full each stream with a size limit is, from 0 to 1."""
    capped = {"triggers": streams.TRIGGERS, "bodies": streams.bucket_stream(streams.PAYLOAD_BUCKET)}
    found = {name: await log.info(stream) for name, stream in capped.items()}
    return {name: max(info.state.bytes / info.config.max_bytes, 0) for name, info in found.items()}


@get(
    "/metrics",
    summary="Prometheus metrics of every service",
    tags=["health"],
    security=[{"admin": []}],
    media_type="text/plain",
)
async def scrape(gateway: Backend) -> Response[bytes]:
    log, families, reports = gateway.service.log, [], []
    with contextlib.suppress(Unavailable):
        families.append(_gauge("store_used_ratio", "1 is full.", "store", await store_use(log)))
        name, lag = "tidegate_projection_lag_events", await gateway.projection.lag()
        families.append(GaugeMetricFamily(name, "Events to project.", lag))
        reports = await process_reports.take(gateway.service)
        families += _of_outboxes(await outboxes.of_all(log, gateway.service.catalog.current))
    families.append(GaugeMetricFamily("tidegate_broker_up", "1 if it answers.", bool(reports)))
    with contextlib.suppress(Behind, sqlite3.DatabaseError):
        families += await asyncio.to_thread(gateway.projection.read, _of_flows)
        families.append(await asyncio.to_thread(gateway.projection.read, _of_topics))

    def render() -> bytes:
        registry = CollectorRegistry()
        registry.register(_Collected(families + _of_processes(reports)))
        return generate_latest(registry)

    media_type = metrics.CONTENT_TYPE.rpartition(";")[0]
    return Response(await asyncio.to_thread(render), media_type=media_type)
