"""Asks the runners about the Python code of one apply, so that its reply tells the truth."""

import asyncio
import contextlib
from collections.abc import Collection

import msgspec
import nats.errors

from tidegate import subjects
from tidegate.answers import Unavailable
from tidegate.code_questions import PULSE_SECONDS, Answer, LoadCode, Question, TryImports
from tidegate.definitions import Project
from tidegate.faults import Fault, Invalid
from tidegate.log import Log

# No one knows how many will answer: so long for a runner that is silent, so long for one more.
_PATIENCE, _QUIET = 4 * PULSE_SECONDS, 0.1
# A runner that is just starting does not listen yet.
_TRIES, _TRY_PAUSE = 8, 0.25


class _NoListener(Exception):
    """The broker's own answer, which has no data, when no runner is subscribed."""


class CodeReload:
    def __init__(self, log: Log, digest: str | None, *, force: bool) -> None:
        """`digest` is that of the code which the caller means, if it has told us."""
        self._log = log
        self._digest = digest
        self._force = force
        self._runners: set[str] = set()
        self._warnings: list[str] = []

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._warnings))

    async def try_imports(self, project: Project) -> None:
        """Raises Invalid if a runner cannot import a step."""
        steps: dict[str, str] = {}
        for name, flow in project.flows.items():
            for index, step in enumerate(flow.steps):
                if step.python:
                    steps.setdefault(step.python, f"flows.{name}.steps[{index}].python")
        if not steps:
            # Whatever Python files lie around are not the project's code.
            self._digest = None
        tables = (project.variables, *(flow.variables for flow in project.flows.values()))
        secrets = {v for table in tables for v in table.values() if v.type == "secret"}
        for _ in range(_TRIES):
            with contextlib.suppress(_NoListener):
                answers = await _ask(self._log, TryImports(list(steps), list(secrets)))
                break
            await asyncio.sleep(_TRY_PAUSE)
        else:
            answers = []
        self._note(answers, "try the steps' imports")
        faults = []
        for failure in (failure for answer in answers for failure in answer.failures):
            fault = Fault(steps[failure.function], failure.error)
            if not failure.timed_out:
                faults.append(fault)
            elif self._force:
                self._warnings.append(str(fault))
            else:
                faults.append(Fault(fault.path, f"{fault.message}; --force applies it anyway"))
        if faults:
            raise Invalid([*dict.fromkeys(faults), *(Fault("", text) for text in self.warnings)])

    async def confirm(self, revision: int) -> None:
        """Waits until the runners hold the code. The apply stands whatever happens here."""
        answers = []
        if self._runners:
            with contextlib.suppress(Unavailable, _NoListener):
                answers = await _ask(self._log, LoadCode(revision), self._runners)
        self._note(answers, "confirm that it has loaded the code")

    def _note(self, answers: list[Answer], asked_to: str) -> None:
        self._runners |= {answer.runner for answer in answers}
        complete = [answer for answer in answers if answer.digest]
        if not self._runners:
            self._warnings.append(
                "no runner answered, so Python code was neither tried nor reloaded; "
                "a runner loads it when it starts"
            )
        elif len(complete) < len(self._runners):
            self._warnings.append(f"a runner fell silent and did not {asked_to}")
        self._warnings += [
            f"the runner at {answer.where} sees other Python code than apply was given, "
            "and runs what it sees; put the code there and apply again"
            for answer in complete
            if self._digest not in (None, answer.digest)
        ]


async def _ask(log: Log, question: Question, expected: Collection[str] = ()) -> list[Answer]:
    """Each runner's last word."""
    answers: dict[str, Answer] = {}
    try:
        client = log.client
        inbox = await client.subscribe(client.new_inbox())
        try:
            await client.publish(subjects.CODE, msgspec.json.encode(question), inbox.subject)
            with contextlib.suppress(TimeoutError):
                while True:
                    finished = {runner for runner, answer in answers.items() if answer.digest}
                    complete = finished and finished >= {*answers, *expected}
                    async with asyncio.timeout(_QUIET if complete else _PATIENCE):
                        message = await inbox.next_msg(None)
                    if not message.data:
                        raise _NoListener
                    answer = msgspec.json.decode(message.data, type=Answer)
                    answers[answer.runner] = answer
        finally:
            await inbox.unsubscribe()
    except nats.errors.Error as error:
        raise Unavailable(str(error)) from error
    return list(answers.values())
