"""Takes one trigger through a flow with the worker's own cycle. A pause ends at once."""

import asyncio
import bdb
import contextlib
import io
import json
import sys
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from tidegate.basics import times
from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.basics.ids import new_id
from tidegate.basics.statuses import Status
from tidegate.bodies import encoding
from tidegate.bodies.flow_responses import Response
from tidegate.context import Context, Trigger
from tidegate.model import events
from tidegate.model.events import Level
from tidegate.project import overrides, selectors
from tidegate.project.definitions import DELIVERIES, Flow, Project
from tidegate.rehearsal import stand_ins, triggers
from tidegate.rehearsal.stand_ins import RehearsalScope, Request, StandIns, Unanswered
from tidegate.rehearsal.triggers import Member, Values
from tidegate.steps import filters, python_step, state, tracebacks
from tidegate.steps.calls import Call, drive
from tidegate.steps.cycle import Cycle, Host, Resumed
from tidegate.steps.emits import Emits
from tidegate.steps.errors import StepFailed
from tidegate.steps.flow_step import ChildResult, ChildWanted, StartChild
from tidegate.steps.journal import Journal, Storage
from tidegate.steps.outline import Outline
from tidegate.steps.values import secrets_in


class Started(NamedTuple):
    """What a `flow` step has started, or would have."""

    flow: str
    variables: dict[str, Any]


@dataclass
class Result:
    status: Status = Status.SUCCESS
    # This is the flow's `result`, and these are the steps' own, in order or by name.
    result: Any = None
    results: list[Any] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    error: BaseException | None = None
    response: Response | None = None
    requests: list[Request] = field(default_factory=list)
    started: list[Started] = field(default_factory=list)
    # These are the topics and bodies of the events that were committed.
    emitted: list[tuple[str, Any]] = field(default_factory=list)
    # This is `ctx.state` as the next cycle would find it.
    state: dict[str, Any] = field(default_factory=dict)


@dataclass
class Rehearsal:
    name: str
    flow: Flow
    # This returns the function that "module:function" names.
    load: Callable[[str], Callable[..., object]]
    # Without a project, as for single steps, any topic will do and nothing is said of the cycle.
    project: Project | None = None
    values: Values = field(default_factory=Values)
    # Steps get these as they are, beside the `values`.
    variables: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    results: Mapping[str, Any] = field(default_factory=dict)
    attempt: int = 1
    actual_runtime: datetime | None = None
    last_runtime: datetime | None = None
    # This reads the fractions in the flow's result and in events.
    fraction: Callable[[str], object] = float
    # With these three, requests, starts of flows and events are real.
    sends: bool = False
    start_child: StartChild | None = None
    on_event: Callable[[events.Emitted], None] = lambda _event: None
    on_line: Callable[[Level, str], None] = lambda _level, _text: None
    on_request: Callable[[Request], None] = lambda _request: None

    def __post_init__(self) -> None:
        self._outline, self._outcome = Outline(self.flow), Result()
        self._hidden = secrets_in(self.values.of_the_flow)
        self._unanswered, self._output = Unanswered(), b""
        self._stored: bytes | None = b""
        for name in self.results.keys() - (known := self._outline.identities):
            hint = suggest(name, known) or f"; its steps are {', '.join(known)}"
            raise Invalid([Fault("", f'"{self.name}" has no step "{name}"{hint}')])

    def write(self, level: Level, text: str) -> None:
        self._outcome.log.append(masked := self.values.masked(text))
        self.on_line(level, masked)

    def run(self, members: list[Member], given_state: Mapping[str, Any]) -> Result:
        outcome, stored = self._outcome, state.pack(dict(given_state), self._hidden)
        self._stored = stored if self._has_state(members[0][0]) else None
        try:
            members = [member for member in members if filters.passes(self.flow, *member)]
        except StepFailed as failure:
            self._failed(failure)
        if not members:
            self.write("INFO", f"The trigger does not match `when`: {self.flow.when}")
            outcome.status = Status.SKIPPED
        elif not outcome.error:
            self._run(members)
        outcome.state = state.unpack(self._stored or b"", self._hidden)
        return outcome

    def _has_state(self, event: events.TriggerEvent) -> bool:
        source = self.project.sources.get(self.flow.source or "") if self.project else None
        is_unordered = source and self.flow.concurrency and not source.key
        return not (is_unordered and event.kind in DELIVERIES)

    def _run(self, members: list[Member]) -> None:
        kinds = StandIns(
            self._start_child,
            self.load,
            self._take_output,
            self.environment,
            results=self.results,
            sends=self.sends,
            on_request=self._note_request,
        )
        batch, entries = [event for event, _ in members], events.Journal()
        resumed = Resumed.of_batch(batch) if self.flow.batch else Resumed(batch[0].trigger_id)
        with asyncio.Runner() as runner:

            def make(call: Call) -> object:
                result = python_step.call(call.function)
                if call.blocks and isinstance(result, Awaitable) and "django.db" in sys.modules:
                    return _as_django_awaits(result)
                return python_step.settle(result, runner.get_loop)

            while pause := self._cycle(members, kinds, resumed, entries, make):
                step, entries = pause
                resumed = Resumed(resumed.first_id, step, _delivery(kinds.result_of(step)))
            if kinds.client:
                runner.run(kinds.client.connections.close())

    def _cycle(
        self,
        members: list[Member],
        kinds: StandIns,
        resumed: Resumed,
        entries: events.Journal,
        make: Callable[[Call], object],
    ) -> tuple[str, events.Journal] | None:
        """Returns the pause that the cycle has ended in, with its journal."""
        outcome, (event, body) = self._outcome, members[-1]
        zone = self.project.timezone if self.project else "UTC"
        initial = self.flow.initial_last_runtime
        batch = [Trigger.for_steps(*member) for member in members]
        context = Context(
            trigger=batch[-1],
            batch=batch if self.flow.batch else None,
            flow=self.name,
            run_id=new_id(),
            attempt=self.attempt,
            variables=dict(self.variables),
            actual_runtime=self.actual_runtime or datetime.now(UTC),
            last_runtime=self.last_runtime or (times.parse(initial, zone) if initial else None),
            write=self.write,
        )
        scope = RehearsalScope(context, self.values.of_the_flow, self._unanswered)
        host = Host(
            kinds,
            step_begins=lambda _number: None,
            step_ends=lambda _number: self._take_output(b"\n" if self._output else b""),
            respond=self._respond,
            failed=self._failed,
            rollback_failed=self._rollback_failed,
            zone=zone,
        )
        topics: Collection[str] | None = self.project.topics if self.project else None
        emits = Emits(topics, secrets=self._hidden.values())
        journal = Journal(entries, self._hidden, Storage(), context.log)
        kept = state.State(self._stored, self._hidden)
        cycle = Cycle(self._outline, context, scope, journal, emits, kept, host)
        with contextlib.ExitStack() as ending:
            ending.callback(emits.close)
            for one in batch:
                ending.callback(one.close)
            try:
                request = selectors.Request(event.headers, event.query, io.BytesIO(body))
                scope.assign(self.flow, event, request)
            except Exception as failure:
                self._failed(failure)
            else:
                drive(cycle.run(resumed), make)
            outcome.results = context.results
            if outcome.error:
                return None
            for emitted in chain(*emits.earlier_parts(), emits.latest):
                outcome.emitted.append((emitted.topic, self._parse(bytes(emitted.body))))
                self.on_event(emitted)
        self._stored = self._stored if cycle.state is None else cycle.state
        outcome.status = Status.WARNING if context.warned else Status.SUCCESS
        outcome.result = cycle.result and self._parse(cycle.result)
        return (cycle.pause.pause.step, cycle.pause.journal) if cycle.pause else None

    def _failed(self, failure: BaseException, step: str = "") -> None:
        self._outcome.status, self._outcome.error = Status.ERROR, failure
        if isinstance(failure, KeyboardInterrupt | bdb.BdbQuit):
            self.write("ERROR", f"{step} was interrupted")
        elif self.project:
            summary = tracebacks.summarise(failure, partial(self.write, "ERROR"), __file__)
            self.write("ERROR", ": ".join(filter(None, (step, summary))))

    def _rollback_failed(self, failure: BaseException) -> None:
        # Ctrl-C and signals such as `pytest.fail()` are meant for whoever runs the rehearsal.
        if not isinstance(failure, Exception):
            raise failure
        self.write("ERROR", f"A rollback callback failed: {failure!r}")

    def _parse(self, data: bytes) -> Any:
        return json.loads(data, parse_float=self.fraction)

    def _respond(self, response: Response) -> None:
        self._outcome.response = self._outcome.response or response

    def _take_output(self, data: bytes) -> None:
        *lines, self._output = (self._output + data).split(b"\n")
        for line in lines:
            self.write("INFO", line.decode(errors="replace").removesuffix("\r"))

    def _note_request(self, request: Request) -> None:
        self._outcome.requests.append(request)
        self.on_request(request)

    async def _start_child(self, wanted: ChildWanted) -> ChildResult:
        self._outcome.started.append(Started(wanted.flow, variables_of(wanted)))
        if self.start_child:
            return await self.start_child(wanted)
        return pretended(wanted)


def _as_django_awaits(step: Awaitable[object]) -> object:
    """Keeps an async step's queries on this thread, and so within a Django test's transaction."""

    async def awaited() -> object:
        return await step

    return sys.modules["asgiref.sync"].async_to_sync(awaited)()


def pretended(wanted: ChildWanted) -> ChildResult:
    return ChildResult(new_id(), Status.SUCCESS if wanted.wait else Status.QUEUED, is_real=False)


def variables_of(wanted: ChildWanted) -> dict[str, Any]:
    request = selectors.Request(
        [("content-type", wanted.content_type)], "", io.BytesIO(wanted.body)
    )
    given = overrides.start_request(request)[0]
    parse = partial(json.loads, parse_float=encoding.number)
    return {n: parse(v.raw) if isinstance(v, selectors.Json) else v for n, v in given.items()}


def _delivery(result: Any) -> Trigger | None:
    if result is None:
        return None
    whole = stand_ins.described(result, "headers")
    headers = {"content-type": "application/json", **whole.get("headers", {})}
    return Trigger(*triggers.made_up("webhook", encoding.as_json(whole["json"]).encode(), headers))
