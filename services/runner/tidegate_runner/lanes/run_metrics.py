"""Reports finished runs to operators, in metrics and in the process log."""

from collections.abc import Iterable

import structlog
from prometheus_client import Counter, Histogram

from tidegate.basics.statuses import Status
from tidegate.model.events import LaneEvent, RunFinished
from tidegate.service.metrics import SECONDS, registry
from tidegate.service.process_log import printable

logger = structlog.get_logger()

_runs = Counter("tidegate_runs", "Finished runs.", ["flow", "status"], registry=registry)
_cycles = Counter("tidegate_cycles", "Ended cycles.", ["flow"], registry=registry)
_seconds = Histogram("tidegate_run_seconds", "Run time.", buckets=SECONDS, registry=registry)


def note(events: Iterable[LaneEvent]) -> None:
    for run in (event for event in events if isinstance(event, RunFinished)):
        _runs.labels(run.flow, run.status).inc()
        _cycles.labels(run.flow).inc(sum(outcome.is_cycle for outcome in run.triggers))
        _seconds.observe((run.finished_at - run.started_at).total_seconds())
        if run.status is Status.ERROR:
            error = printable(run.error or run.reason or "")
            logger.warning("run_failed", flow=run.flow, run=run.run_id, error=error)
