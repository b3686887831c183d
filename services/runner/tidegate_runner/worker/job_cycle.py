"""Runs a cycle for one trigger of a job, and describes for the runner how it ended."""

import io
import os
import time
import traceback
from collections.abc import Callable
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
from tidegate.steps import cycle, filters, learned_secrets, python_step
from tidegate.steps.cycle import Host
from tidegate.steps.errors import StepFailed
from tidegate.steps.kinds import Kinds
from tidegate.steps.scope import Scope
from tidegate_runner.protocol import Ended, Job, clean, cycle_span
from tidegate_runner.worker.interruption import Interrupted, interruptible
from tidegate_runner.worker.output import Output

_MAX_ERROR = 64 * KIB
# Each step starts in this folder, even if an earlier step has changed the working folder.
_PROJECT = str(Path.cwd())
_OWN_FOLDERS = (str(Path(__file__).parent), str(Path(cycle.__file__).parent))


class Outside(NamedTuple):
    """A cycle reaches the world outside its worker only through these."""

    output: Output
    kinds: Kinds
    respond: Callable[[Response], None]


def run(job: Job, event: TriggerEvent, body: bytes, attempt: int, outside: Outside) -> Ended:
    started_at, output = datetime.now(UTC), outside.output
    request = Request(event.headers, event.query, io.BytesIO(body))
    try:
        if filters.applies(job.flow, event) and not filters.matches(job.flow.when, request):
            return Ended(started_at, started_at, filtered=True)
    except StepFailed as failure:
        return Ended(started_at, started_at, error=clean(str(failure))[:_MAX_ERROR], permanent=True)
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
        write=output.write,
    )
    ended, span = Ended(started_at, started_at), cycle_span(job.run_id, event)
    context.tracestate = traces.state(event.headers) if span else None

    def watch_step(number: int, step: Callable[[], object]) -> object:
        output.step = number
        os.chdir(_PROJECT)
        context.traceparent = span.child(number).traceparent if span else None
        began = time.perf_counter()
        try:
            with interruptible:
                result = step()
        finally:
            ended.steps.append(round(1000 * (time.perf_counter() - began), 2))
        if number < len(job.flow.steps):
            output.flush()
        return result

    def failed(failure: BaseException) -> None:
        if number := output.step:
            ended.step = f"step {number} ({job.flow.steps[number - 1].label})"
        ended.interrupted = isinstance(failure, Interrupted)
        if not ended.interrupted:
            error = ": ".join(filter(None, (ended.step, _log_failure(failure, output))))
            ended.error = clean(learned_secrets.mask(error)[:_MAX_ERROR])
            ended.permanent = isinstance(failure, Permanent)
            ended.least_wait = failure.least_wait if isinstance(failure, StepFailed) else 0

    def rollback_failed(failure: BaseException) -> None:
        output.write("ERROR", f"A rollback callback failed: {_log_failure(failure, output)}")

    output.begin_cycle()
    scope = Scope(context, job.values)
    try:
        scope.assign(job.flow, event, request)
    except Exception as failure:
        failed(failure)
    else:
        steps = [partial(outside.kinds.run, s, n, scope) for n, s in enumerate(job.flow.steps, 1)]
        host = Host(python_step.kept_loop, watch_step, outside.respond, failed, rollback_failed)
        cycle.run(context, steps, host, auto_commit=job.flow.auto_commit)
    output.end_cycle()
    context.trigger.close()
    ended.finished_at, ended.warned = datetime.now(UTC), context.warned
    return ended


def _log_failure(failure: BaseException, output: Output) -> str:
    """Logs the traceback without Tidegate's leading frames, and returns the error's summary."""
    if isinstance(failure, StepFailed):
        return str(failure)
    frames = failure.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frames = frames.tb_next
    output.write("ERROR", "".join(traceback.format_exception(None, failure, frames)).rstrip())
    if isinstance(failure, SyntaxError):
        return f"{type(failure).__name__}: {failure}"
    return traceback.format_exception_only(failure)[0].strip()
