"""Runs a step in a unit test, with no broker.

result = testing.run(import_order, json={"order": 7}, variables={"currency": "EUR"})
assert result.status == "SUCCESS"
"""

import asyncio
import contextlib
import json as jsonlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import Any
from urllib.parse import urlencode

from msgspec.structs import replace

from tidegate.basics.ids import new_id
from tidegate.basics.statuses import Status
from tidegate.bodies import forms
from tidegate.bodies.flow_responses import Response
from tidegate.context import Context, Trigger
from tidegate.model.events import TriggerReceived
from tidegate.project.definitions import Flow, Step
from tidegate.steps import python_step
from tidegate.steps.calls import drive
from tidegate.steps.cycle import Cycle, Host, Resumed
from tidegate.steps.emits import Emits
from tidegate.steps.flow_step import ChildResult, ChildWanted
from tidegate.steps.journal import Journal, Storage
from tidegate.steps.kinds import Kinds
from tidegate.steps.outline import Outline
from tidegate.steps.python_step import settle
from tidegate.steps.scope import Scope
from tidegate.steps.state import State, pack, unpack


@dataclass(frozen=True)
class Result:
    status: Status
    # These are the steps' return values, in order.
    results: list[Any]
    # These are the texts that the steps passed to `ctx.log` and `ctx.warn`.
    log: list[str]
    error: Exception | None
    response: Response | None
    # These are the topics and bodies of the events, if the cycle has committed.
    emitted: list[tuple[str, Any]]
    # This is `ctx.state` as the next cycle would find it.
    state: dict[str, Any]


def run(
    *steps: Callable[[Context], object],
    body: bytes | str = b"",
    json: object = None,
    batch: Sequence[object] | None = None,
    form: Mapping[str, str] | None = None,
    files: Mapping[str, tuple[str, bytes]] | None = None,
    headers: Mapping[str, str] | None = None,
    query: Mapping[str, str] | None = None,
    variables: Mapping[str, Any] | None = None,
    state: Mapping[str, Any] | None = None,
    attempt: int = 1,
    actual_runtime: datetime | None = None,
    last_runtime: datetime | None = None,
) -> Result:
    """Runs sync or async steps as one cycle, with commit or rollback. Call it from sync code.

    `batch` gives the JSON bodies of a batch's triggers, in place of `json`.
    """
    earlier, json = (batch[:-1], batch[-1]) if batch else ((), json)
    kind, content = "", body.encode() if isinstance(body, str) else body
    if json is not None:
        kind, content = "application/json", jsonlib.dumps(json).encode()
    elif form or files:
        uploads = ((name, forms.Upload(*file)) for name, file in (files or {}).items())
        kind, content = forms.encode([*(form or {}).items(), *uploads])
    sent = {"content-type": kind} if kind else {}
    sent |= {name.lower(): value for name, value in (headers or {}).items()}
    now, log = datetime.now(UTC), list[str]()
    encoded = urlencode(query or {})
    event = TriggerReceived(new_id(), "webhook", now, 0, headers=list(sent.items()), query=encoded)
    triggers = [
        Trigger(replace(event, trigger_id=new_id()), jsonlib.dumps(one).encode()) for one in earlier
    ]
    triggers.append(Trigger(event, content))
    context = Context(
        trigger=triggers[-1],
        batch=triggers if batch else None,
        flow="test",
        run_id=new_id(),
        attempt=attempt,
        variables=dict(variables or {}),
        actual_runtime=actual_runtime or now,
        last_runtime=last_runtime,
        write=lambda _level, text: log.append(text),
    )
    errors, responses = list[BaseException](), list[Response]()

    def rollback_failed(error: BaseException) -> None:
        log.append(f"A rollback callback failed: {_of_the_step(error)!r}")

    # The steps are known by their places, since two of them may have the same name.
    outline = Outline(Flow([Step(python=str(place)) for place in range(len(steps))]))
    host = Host(
        kinds=Kinds(_no_child, lambda place: steps[int(place)], lambda _output: None),
        step_begins=lambda _number: None,
        step_ends=lambda _number: None,
        respond=responses.append,
        failed=lambda error, _step: errors.append(error),
        rollback_failed=rollback_failed,
    )
    journal = Journal({}, {}, Storage(), context.log)
    emits, stored = Emits(), pack(dict(state or {}), {})
    with asyncio.Runner() as runner, contextlib.closing(context.trigger), contextlib.closing(emits):
        cycle = Cycle(outline, context, Scope(context, {}), journal, emits, State(stored, {}), host)
        calls = cycle.run(Resumed(event.trigger_id))
        drive(calls, lambda call: settle(python_step.call(call.function), runner.get_loop))
        events = [*chain(*emits.earlier_parts()), *emits.latest]
    left = unpack(stored if cycle.state is None else cycle.state, {})
    if errors:
        return Result(Status.ERROR, context.results, log, _of_the_step(errors[0]), None, [], left)
    status = Status.WARNING if context.warned else Status.SUCCESS
    emitted = [(event.topic, jsonlib.loads(bytes(event.body))) for event in events]
    return Result(status, context.results, log, None, next(iter(responses), None), emitted, left)


def _of_the_step(error: BaseException) -> Exception:
    """Raises Ctrl-C and signals such as `pytest.fail()` again, which are meant for the test."""
    if not isinstance(error, Exception):
        raise error
    return error


async def _no_child(_wanted: ChildWanted) -> ChildResult:
    raise NotImplementedError("only Python steps run here")
