"""Runs a cycle for one trigger of a job, and describes for the runner how it ended."""

import asyncio
import io
import time
import traceback
from collections.abc import Callable, Container
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tidegate.basics.units import KIB
from tidegate.bodies.flow_responses import Response
from tidegate.context import Context, Permanent, Trigger
from tidegate.model.events import TriggerEvent
from tidegate.project.selectors import Request
from tidegate.service import traces
from tidegate.steps import cycle, filters, learned_secrets
from tidegate.steps.cycle import Call, Calls, Host
from tidegate.steps.errors import StepFailed
from tidegate.steps.kinds import Kinds
from tidegate.steps.scope import Scope
from tidegate_runner.protocol import Ended, Job, clean, cycle_span
from tidegate_runner.worker import django_connections
from tidegate_runner.worker.interruption import Interrupted
from tidegate_runner.worker.output import CycleLog

_MAX_ERROR = 64 * KIB
PROJECT = str(Path.cwd())
_OWN_FOLDERS = tuple(
    str(Path(file).parent) for file in (__file__, cycle.__file__, asyncio.__file__)
)


class Outside(NamedTuple):
    """A cycle reaches the world outside its worker only through these, and its log."""

    kinds: Kinds
    # These Python steps are known to be async functions.
    async_steps: Container[str]
    respond: Callable[[Response], None]


def run(
    job: Job, event: TriggerEvent, body: bytes, attempt: int, log: CycleLog, outside: Outside
) -> Calls[Ended]:
    started_at, flow = datetime.now(UTC), job.flow
    ended = Ended(log.strand, started_at, started_at)
    request = Request(event.headers, event.query, io.BytesIO(body))
    try:
        if filters.applies(flow, event) and not filters.matches(flow.when, request):
            return replace(ended, filtered=True)
    except StepFailed as failure:
        return replace(ended, error=clean(str(failure))[:_MAX_ERROR], permanent=True)
    # A manual start's request only carries its variables, and is not for steps to forward.
    bare = event.kind in ("manual", "flow")
    context = Context(
        trigger=Trigger(replace(event, headers=[]), b"") if bare else Trigger(event, body),
        flow=job.name,
        run_id=job.run_id,
        attempt=attempt,
        variables={},
        actual_runtime=job.actual_runtime,
        last_runtime=job.last_runtime,
        write=log.write,
    )
    span, began = cycle_span(job.run_id, event), 0.0
    context.tracestate = traces.state(event.headers) if span else None

    def step_begins(number: int) -> None:
        nonlocal began
        log.step, began = number, time.perf_counter()
        context.traceparent = span.child(number).traceparent if span else None

    def step_ends(number: int) -> None:
        ended.steps.append(round(1000 * (time.perf_counter() - began), 2))
        if number < len(flow.steps):
            log.flush()

    def failed(failure: BaseException) -> None:
        if number := log.step:
            ended.step = f"step {number} ({flow.steps[number - 1].label})"
        ended.interrupted = isinstance(failure, Interrupted)
        if not ended.interrupted:
            error = ": ".join(filter(None, (ended.step, _log_failure(failure, log))))
            ended.error = clean(learned_secrets.mask(error)[:_MAX_ERROR])
            ended.permanent = isinstance(failure, Permanent)
            ended.least_wait = failure.least_wait if isinstance(failure, StepFailed) else 0
            ended.raised = not isinstance(failure, StepFailed | Permanent)

    def rollback_failed(failure: BaseException) -> None:
        log.write("ERROR", f"A rollback callback failed: {_log_failure(failure, log)}")

    scope = Scope(context, job.values)
    try:
        scope.assign(flow, event, request)
    except Exception as failure:
        failed(failure)
    else:
        steps = [
            Call(
                partial(outside.kinds.run, step, number, scope, context),
                step.python is not None and step.python not in outside.async_steps,
                True,
            )
            for number, step in enumerate(flow.steps, 1)
        ]
        host = Host(step_begins, step_ends, outside.respond, failed, rollback_failed)
        _close_old_connections(job)
        yield from cycle.run(context, steps, host, auto_commit=flow.auto_commit)
        _close_old_connections(job)
    log.flush()
    context.trigger.close()
    ended.finished_at, ended.warned = datetime.now(UTC), context.warned
    return ended


def _close_old_connections(job: Job) -> None:
    # In a shared worker the cycle's own thread does this.
    if django_connections.in_use() and not job.shared:
        django_connections.close_old()


def _log_failure(failure: BaseException, log: CycleLog) -> str:
    """Logs the traceback without Tidegate's leading frames, and returns the error's summary."""
    if isinstance(failure, StepFailed):
        return str(failure)
    frames = failure.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frames = frames.tb_next
    log.write("ERROR", "".join(traceback.format_exception(None, failure, frames)).rstrip())
    if isinstance(failure, SyntaxError):
        return f"{type(failure).__name__}: {failure}"
    return traceback.format_exception_only(failure)[0].strip()
