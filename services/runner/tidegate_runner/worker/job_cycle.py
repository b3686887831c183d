"""Runs a cycle for one trigger of a job, and describes for the runner how it ended."""

import io
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.basics.units import KIB
from tidegate.bodies.flow_responses import Response
from tidegate.context import Context, Permanent, Trigger
from tidegate.model import events
from tidegate.model.events import Emission, Emitted, TriggerEvent
from tidegate.project.definitions import DELIVERIES
from tidegate.project.selectors import Request
from tidegate.service import traces
from tidegate.steps import filters, learned_secrets, tracebacks
from tidegate.steps.calls import Call, Calls
from tidegate.steps.cycle import Cycle, Host, Resumed
from tidegate.steps.emits import Emits
from tidegate.steps.errors import BadInput, StepFailed
from tidegate.steps.journal import Journal, Storage
from tidegate.steps.kinds import Kinds
from tidegate.steps.scope import Scope
from tidegate.steps.state import State
from tidegate_runner.protocol import Ended, Job, clean, cycle_span
from tidegate_runner.worker import django_connections
from tidegate_runner.worker.interruption import Interrupted
from tidegate_runner.worker.output import CycleLog

_MAX_ERROR = 64 * KIB
_SPLIT = "This is only a part of the batch that was parked, so it starts from the first step"
PROJECT = str(Path.cwd())


class Outside(NamedTuple):
    """A cycle reaches the world outside its worker only through these, and its log."""

    kinds: Kinds
    respond: Callable[[Response], None]
    fetch_body: Callable[[TriggerEvent], Awaitable[bytes | None]]
    # This copies the trigger's large body for a pause, and tells whether it was still there.
    copy_body: Callable[[], Awaitable[bool]]
    # This stores a part of a large emission, and gives its sequence.
    stage: Callable[[list[Emitted]], Awaitable[int]]


class Attempt(NamedTuple):
    # These are the triggers with their bodies. Only a batch has more than one.
    members: list[tuple[TriggerEvent, bytes]]
    number: int
    # Earlier attempts have added this to the journal that the trigger came with.
    kept: events.Journal
    storage: Storage
    state: bytes | None


def body_of(event: TriggerEvent, outside: Outside) -> Calls[bytes | None]:
    """Returns None if the body is large and no longer stored."""
    if event.object:
        body: bytes | None = yield Call(partial(outside.fetch_body, event))
        return body
    # A scheduler leaves a delivery's body out if the woken trigger would not fit an event.
    return None if event.size > len(event.body) else event.body


def run(job: Job, attempt: Attempt, log: CycleLog, outside: Outside) -> Calls[Ended]:
    started_at, outline, members = wall_clock.now(), job.outline, attempt.members
    flow, first = outline.flow, members[0][0]
    ended = Ended(log.strand, started_at, started_at)
    if flow.when:
        try:
            passing = [filters.passes(flow, *member) for member in members]
        except StepFailed as failure:
            return replace(ended, error=clean(str(failure))[:_MAX_ERROR], permanent=True)
        if not (members := list(compress(members, passing))):
            return replace(ended, filtered=True)
        ended.left_out = [place for place, passes in enumerate(passing) if not passes]
    (event, body), triggers = members[-1], [Trigger.for_steps(*member) for member in members]
    request, past = Request(event.headers, event.query, io.BytesIO(body)), event.past
    is_batch = flow.batch and event.kind in DELIVERIES and not (past and past.is_its_own)
    context = Context(
        trigger=triggers[-1],
        batch=triggers if flow.batch else None,
        flow=job.name,
        run_id=job.run_id,
        attempt=attempt.number,
        variables={},
        actual_runtime=job.actual_runtime,
        last_runtime=job.last_runtime,
        write=log.write,
    )
    span, began = cycle_span(job.run_id, first), 0.0
    context.tracestate = traces.state(first.headers) if span else None

    def step_begins(number: int) -> None:
        nonlocal began
        log.step, began = number, time.perf_counter()
        context.traceparent = span.child(number).traceparent if span else None

    def step_ends(number: int) -> None:
        ended.steps.append(round(1000 * (time.perf_counter() - began), 2))
        if number < len(flow.steps):
            log.flush()

    def failed(failure: BaseException, step: str = "") -> None:
        ended.step, ended.interrupted = step, isinstance(failure, Interrupted)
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
        if (parked := first.parked_batch) and parked.count != len(members) and not attempt.kept:
            context.warn(_SPLIT)
        if is_batch:
            resumed = Resumed.of_batch(member for member, _ in members)
        else:
            resumed = yield from _resumed(event, outside)
        entries = past.journal | attempt.kept if past else attempt.kept
        depth = max(member.depth for member, _ in members) if flow.batch else event.depth
        # With `context.log` the two would hold each other, and only the collector could free them.
        journal = Journal(entries, job.secrets, attempt.storage, partial(log.write, "INFO"))
        before_pause = partial(_keep_body, event, outside)
        own = (step_begins, step_ends, outside.respond, failed, rollback_failed, before_pause)
        emits = Emits(job.topics, depth, job.largest_event, job.secrets.values())
        state = State(attempt.state, job.secrets)
        cycle = Cycle(
            outline, context, scope, journal, emits, state, Host(outside.kinds, *own, job.zone)
        )
        _close_old_connections(job)
        yield from cycle.run(resumed)
        _close_old_connections(job)
        if emits.count and not (ended.error or ended.interrupted):
            staged = []
            for part in emits.earlier_parts():
                staged.append((yield Call(partial(outside.stage, part))))
            cause = (event.trigger_id, depth + 1, emits.latest, staged)
            ended.emission = msgspec.json.encode(
                Emission(*cause, span.traceparent if span else None)
            )
        emits.close()
        ended.recalled, ended.passed_over = cycle.recalled, cycle.passed_over
        ended.pause, ended.state = cycle.pause, cycle.state
        ended.result = cycle.result and learned_secrets.mask(cycle.result.decode()).encode()
        for result in context.results if outline.pauses else ():
            if isinstance(result, Trigger):
                result.close()
    log.flush()
    for trigger in triggers:
        trigger.close()
    ended.finished_at, ended.warned = wall_clock.now(), context.warned
    return ended


def _resumed(event: TriggerEvent, outside: Outside) -> Calls[Resumed]:
    if (past := event.past) is None:
        return Resumed(event.trigger_id)
    first_id = past.trigger_id or event.trigger_id
    if (delivery := past.delivery) is None:
        return Resumed(first_id, past.pause)
    body = yield from body_of(delivery, outside)
    return Resumed(first_id, past.pause, Trigger(delivery, body))


async def _keep_body(event: TriggerEvent, outside: Outside) -> None:
    if event.object and not await outside.copy_body():
        raise BadInput("Failed to read file from storage")


def _close_old_connections(job: Job) -> None:
    # In a shared worker the cycle's own thread does this.
    if django_connections.in_use() and not job.shared:
        django_connections.close_old()


def _log_failure(failure: BaseException, log: CycleLog) -> str:
    return tracebacks.summarise(failure, partial(log.write, "ERROR"), __file__)
