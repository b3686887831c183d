"""Runs one cycle: applies the steps to one trigger, and then commits, pauses or rolls back."""

import hashlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from msgspec.structs import replace

from tidegate.basics.ids import new_id
from tidegate.bodies.flow_responses import Response
from tidegate.context import Callback, Context, Results
from tidegate.model.events import TriggerEvent
from tidegate.steps import json_values, pause_step
from tidegate.steps.calls import Call, Calls
from tidegate.steps.changed_variables import VariablesBefore
from tidegate.steps.emits import Emits
from tidegate.steps.errors import BadInput, NotKept
from tidegate.steps.journal import AT_PAUSE, MAX_RESULT, Journal
from tidegate.steps.journal_entries import Entry
from tidegate.steps.kinds import Kinds
from tidegate.steps.outline import Outline, OutlinedStep
from tidegate.steps.pause_step import PauseWanted
from tidegate.steps.scope import Scope
from tidegate.steps.state import State


class Host(NamedTuple):
    """Holds what differs between a worker and a test."""

    kinds: Kinds
    # These two get a step's number, from 1.
    step_begins: Callable[[int], None]
    step_ends: Callable[[int], None]
    respond: Callable[[Response], None]
    # This gets the error that ends the cycle and the name of its step, before the rollback.
    failed: Callable[[BaseException, str], None]
    rollback_failed: Callable[[BaseException], None]
    # This makes sure that the trigger can be stored for a pause.
    before_pause: Callable[[], Awaitable[None] | None] = lambda: None
    zone: str = "UTC"


class Resumed(NamedTuple):
    """Says where a trigger goes on that has been paused or parked."""

    first_id: str
    pause: str | None = None
    # This is the result of that pause.
    delivery: object = None

    @classmethod
    def of_batch(cls, members: Iterable[TriggerEvent]) -> "Resumed":
        """Other members make another request, which must not get the same idempotency key."""
        ids = ((event.past and event.past.trigger_id) or event.trigger_id for event in members)
        return cls(hashlib.sha256(" ".join(ids).encode()).hexdigest()[:32])


class Cycle:
    def __init__(
        self,
        outline: Outline,
        context: Context,
        scope: Scope,
        journal: Journal,
        emits: Emits,
        state: State,
        host: Host,
    ) -> None:
        self._outline = outline
        self._context = context
        self._scope = scope
        self._journal = journal
        self._emits = emits
        self._state = state
        self._host = host
        self._noted_state: bytes | None = None
        self._number = 1
        # This is set while something other than a step could fail.
        self._place = ""
        self._initial = VariablesBefore(context.variables) if outline.pauses else None
        # These have the numbers of the steps that were taken from the journal, or passed over.
        self.recalled: list[int] = []
        self.passed_over: list[int] = []
        # A cycle that has committed has at most one of these.
        self.pause: PauseWanted | None = None
        self.result: bytes | None = None
        # This is set if the cycle has committed a change to its key's state.
        self.state: bytes | None = None
        context.results, context.call_once = Results(outline.identities), journal.once
        context.add_event = emits.emit
        context.get_state, context.set_state = state.get, state.replace

    def run(self, resumed: Resumed) -> Calls[None]:
        context, host = self._context, self._host
        try:
            yield from self._steps(resumed)
            yield from self._commit()
            if self._emits.refusal:
                raise self._emits.refusal
            self.state = self._state.packed()
        except BaseException as failure:
            self.pause = self.result = None
            host.failed(failure, self._place or self._named(self._number))
            while context.rollbacks:
                try:
                    yield from _call_back(context.rollbacks.pop())
                except BaseException as further:
                    host.rollback_failed(further)

    def _named(self, number: int) -> str:
        return f"step {number} ({self._outline.steps[number - 1].step.label})"

    def _steps(self, resumed: Resumed) -> Calls[None]:
        outline, host = self._outline, self._host
        if self._journal.entries and (paused := self._journal.get(AT_PAUSE)):
            self._restore(paused[0])
        for self._number, known in enumerate(outline.steps, 1):
            host.step_begins(self._number)
            try:
                if self._journal.entries and self._recall(known, resumed):
                    continue
                if self._is_passed_over(known):
                    self._pass_over()
                elif known.step.is_pause:
                    return (yield from self._pause(known))
                else:
                    yield from self._do(known, resumed.first_id)
            finally:
                host.step_ends(self._number)
        if outline.flow.result is not None:
            self._place = "result"
            self.result, self._place = self._flow_result(), ""
        return None

    def _recall(self, known: OutlinedStep, resumed: Resumed) -> bool:
        """Takes the step's result from the journal, if it need not run."""
        context, found = self._context, self._journal.get(known.identity)
        if found and found[0].is_outdated(self._state.fingerprint):
            context.log(f"Repeating {self._named(self._number)}, as the state has changed since")
            found = None
        is_behind = self._number <= self._outline.pauses.get(resumed.pause or "", 0)
        if not (found and (found[0].committed or known.journalled)):
            if is_behind:
                context.log(f"Passed over {self._named(self._number)}, as it lies before the pause")
                self._pass_over()
            return is_behind
        entry, result = found
        if entry.passed_over:
            self._pass_over()
            return True
        self._restore(entry)
        if known.identity == resumed.pause:
            result = resumed.delivery
            context.log(f"Resumed after {self._named(self._number)}{_how(known, result)}")
        elif not is_behind:
            context.log(f"Not repeating {self._named(self._number)}: its result is in the journal")
        context.results.append(result)
        self.recalled.append(self._number)
        return True

    def _restore(self, entry: Entry) -> None:
        context = self._context
        context.variables |= json_values.load(bytes(entry.variables))
        context.warned |= entry.warned
        if entry.state is not None:
            self._state.restore(entry.state)
            self._noted_state = self._state.packed()
        for event in entry.emitted:
            # A replay may share its journal with another, and a trigger's id must be unique.
            self._emits.add(replace(event, trigger_id=new_id()))
        context.runtimes = entry.runtimes or context.runtimes

    def _is_passed_over(self, known: OutlinedStep) -> bool:
        step, holds = known.step, self._scope.holds
        return bool((step.if_ and not holds(step.if_)) or (step.unless and holds(step.unless)))

    def _pass_over(self) -> None:
        self._context.results.append(None)
        self.passed_over.append(self._number)

    def _do(self, known: OutlinedStep, first_id: str) -> Calls[None]:
        context, journal, kinds = self._context, self._journal, self._host.kinds
        python, flow = known.step.python, self._outline.flow
        if known.journalled and journal.storage.is_behind():
            yield Call(journal.storage.caught_up, is_step=True)
        before = VariablesBefore(context.variables) if python and known.journalled else None
        calls, emitted = len(journal.called), self._emits.count
        run = partial(kinds.run, known, first_id, self._scope, context)
        result = yield from _make(Call(run, bool(python) and python not in kinds.async_steps, True))
        if self._emits.refusal:
            raise self._emits.refusal
        context.results.append(result)
        if flow.auto_commit:
            yield from self._commit()
        # If nothing is left that could fail, the cycle's outcome says it all.
        is_end = self._number == len(flow.steps) and not context.commits and flow.result is None
        if known.journalled and not is_end:
            self._note(known, result, before, calls, emitted)

    def _note(
        self,
        known: OutlinedStep,
        result: object,
        before: VariablesBefore | None,
        calls: int,
        emitted: int,
    ) -> None:
        context = self._context
        try:
            facts: dict[str, Any] = (
                {"variables": before.changed(context.variables)} if before else {}
            )
            if before and self._state.is_used:
                facts["state_was"] = self._state.fingerprint
                if (state := self._state.packed()) != self._noted_state:
                    facts["state"] = self._state.stored if state is None else state
                    self._noted_state = state
            self._journal.note(
                known.identity,
                result,
                calls,
                whole=known.step.only_reads,
                warned=context.warned,
                emitted=self._emits.since(emitted),
                **facts,
            )
        except NotKept as error:
            if not (known.step.python or known.step.only_reads):
                raise BadInput(error.about("its result")) from None
            context.log(f"A later attempt would run this step again: {error.about('its result')}")

    def _pause(self, known: OutlinedStep) -> Calls[None]:
        context, journal, what = self._context, self._journal, ""
        wanted = pause_step.wanted(known, context, self._scope, self._host.zone)
        assert self._initial
        journal.forget_all_calls()
        try:
            for number, result in enumerate([*context.results, None], 1):
                what = f"the result of {self._named(number)}"
                identity, skipped = self._outline.identities[number - 1], number in self.passed_over
                journal.put(identity, result, committed=True, passed_over=skipped)
            what = "what the steps put into variables"
            facts = {"warned": context.warned, "runtimes": context.runtimes}
            changed = self._initial.changed(context.variables)
            journal.put(AT_PAUSE, None, whole=False, variables=changed, **facts)
        except NotKept as error:
            raise BadInput(f"cannot pause, because {error.about(what)}") from None
        yield Call(self._host.before_pause, is_step=True)
        wanted.journal, self.pause = journal.entries, wanted

    def _flow_result(self) -> bytes:
        try:
            result = json_values.dump(self._scope.fill_json(self._outline.flow.result), typed=False)
        except NotKept as error:
            raise BadInput(error.about("it")) from None
        if len(result) > MAX_RESULT:
            raise BadInput(f"it is too large: {len(result):,} bytes, and the limit is 256 KiB")
        return result

    def _commit(self) -> Calls[None]:
        context = self._context
        if context.commits:
            # A state that cannot be saved must fail the cycle while it can still roll back.
            self._state.packed()
        while context.commits:
            yield from _call_back(context.commits.pop(0))
        context.rollbacks.clear()
        if response := context.response:
            context.response = None
            self._host.respond(response)


def _how(known: OutlinedStep, delivery: object) -> str:
    if known.step.wait_for is None:
        return ""
    return f", with delivery {getattr(delivery, 'id', '')}" if delivery else ", which timed out"


def _call_back(callback: Callback) -> Calls[object]:
    return _make(Call(callback, not iscoroutinefunction(callback)))


def _make(call: Call) -> Calls[object]:
    try:
        return (yield call)
    except SystemExit as leaving:
        # A command-line function ends with `sys.exit(0)` when all went well.
        if leaving.code not in (0, None):
            raise
        return None
    except StopIteration as failure:
        # Python would turn this into an error about generators, which the user has not written.
        raise RuntimeError("StopIteration") from failure
