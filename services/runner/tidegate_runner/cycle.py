"""One cycle: the steps applied to one trigger, then commit or rollback."""

import io
import os
import time
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from tidegate import traces
from tidegate.context import Context, Permanent, Trigger
from tidegate.definitions import Step
from tidegate.events import TriggerEvent
from tidegate.responses import Response
from tidegate.selectors import Request
from tidegate.units import KIB
from tidegate_runner import (
    command_step,
    filters,
    flow_step,
    learned_secrets,
    python_step,
    respond_step,
    step_spans,
)
from tidegate_runner.flow_step import StartChild
from tidegate_runner.interruption import Interrupted, interruptible
from tidegate_runner.messages import Ended, Job, clean
from tidegate_runner.output import Output
from tidegate_runner.values import Scope, StepFailed

_MAX_ERROR = 64 * KIB
# Each step starts here, wherever another has gone.
_PROJECT = str(Path.cwd())
_OWN_FOLDER = str(Path(__file__).parent)


class Outside(NamedTuple):
    """What a cycle needs of the world outside its worker."""

    output: Output
    start_child: StartChild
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
    output.begin_cycle()
    ended = Ended(started_at, started_at)
    try:
        scope = Scope(context, job.values)
        scope.assign(job.flow, event, request)
        _steps(job, context, scope, outside, ended.steps, event)
    except Interrupted:
        ended.interrupted, ended.step = True, _where(job, output.step)
        _roll_back(context, output)
    except BaseException as failure:
        ended.step, ended.permanent = _where(job, output.step), isinstance(failure, Permanent)
        error = ": ".join(filter(None, (ended.step, _report(failure, output))))
        ended.error = clean(learned_secrets.mask(error)[:_MAX_ERROR])
        ended.least_wait = failure.least_wait if isinstance(failure, StepFailed) else 0
        _roll_back(context, output)
    output.end_cycle()
    context.trigger.close()
    ended.finished_at, ended.warned = datetime.now(UTC), context.warned
    return ended


def _steps(
    job: Job,
    context: Context,
    scope: Scope,
    outside: Outside,
    took: list[float],
    event: TriggerEvent,
) -> None:
    span = step_spans.of_cycle(job.run_id, event)
    context.tracestate = traces.state(event.headers) if span else None
    for number, step in enumerate(job.flow.steps, 1):
        outside.output.step = number
        os.chdir(_PROJECT)
        context.traceparent, began = (
            span.child(number).traceparent if span else None,
            time.perf_counter(),
        )
        try:
            with interruptible:
                result = python_step.settle(
                    _call(step, number, context, scope, outside.start_child)
                )
        finally:
            took.append(round(1000 * (time.perf_counter() - began), 2))
        context.results.append(result)
        if not (job.flow.auto_commit or number == len(job.flow.steps)):
            outside.output.flush()
            continue
        _commit(context)
        if response := context.response:
            context.response = None
            outside.respond(response)


def _call(step: Step, number: int, context: Context, scope: Scope, start_child: StartChild) -> Any:
    if step.python:
        return python_step.call(python_step.load(step.python), context)
    if step.flow:
        return flow_step.run(step, context, scope, start_child)
    if step.respond:
        return respond_step.run(step.respond, context, scope)
    if step.http:
        # aiohttp is slow to import and large, and most workers never need it.
        from tidegate_runner import http_step

        return http_step.run(step.http, number, context, scope)
    return command_step.run(step.command or [], context, scope)


def _commit(context: Context) -> None:
    """Not interruptible: a commit that has begun gets its chance to end."""
    while context.commits:
        python_step.settle(python_step.call(context.commits.pop(0)))
    context.rollbacks.clear()


def _roll_back(context: Context, output: Output) -> None:
    while context.rollbacks:
        try:
            python_step.settle(context.rollbacks.pop()())
        except BaseException as failure:
            output.write("ERROR", f"A rollback callback failed: {_report(failure, output)}")


def _where(job: Job, number: int | None) -> str:
    return f"step {number} ({job.flow.steps[number - 1].label})" if number else ""


def _report(failure: BaseException, output: Output) -> str:
    """Logs the traceback from the user's own code on, and gives the error's summary."""
    if isinstance(failure, StepFailed):
        return str(failure)
    frames = failure.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
        frames = frames.tb_next
    output.write("ERROR", "".join(traceback.format_exception(None, failure, frames)).rstrip())
    if isinstance(failure, SyntaxError):
        return f"{type(failure).__name__}: {failure}"
    return traceback.format_exception_only(failure)[0].strip()
