"""Has the runners try and load the Python code of an apply, so its reply can report on them."""

import asyncio
import contextlib

from tidegate.basics.errors import Fault, Invalid
from tidegate.model import subjects
from tidegate.model.code_questions import PULSE_SECONDS, Answer, LoadCode, Question, TryImports
from tidegate.project.definitions import Project
from tidegate.store import signals
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log

# The number of runners is unknown, so collecting answers ends after this many seconds of silence.
_WAIT_FOR_SILENT, _WAIT_FOR_MORE = 4 * PULSE_SECONDS, 0.1
# A runner that is just starting does not listen yet, so the first question is repeated.
_TRIES, _TRY_PAUSE = 8, 0.25


class CodeReload:
    def __init__(self, log: Log, digest: str | None, *, force: bool) -> None:
        """`digest` identifies the code that the caller means to apply, if it was sent."""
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
            # No step uses Python, so it does not matter if the runners see other Python files.
            self._digest = None
        secrets = set(project.secrets)
        for _ in range(_TRIES):
            if (answers := await self._ask(TryImports(list(steps), list(secrets)))) is not None:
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
        answers: list[Answer] = []
        if self._runners:
            with contextlib.suppress(Unavailable):
                answers = await self._ask(LoadCode(revision)) or []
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

    async def _ask(self, question: Question) -> list[Answer] | None:
        """Returns each runner's last answer, or None if no runner is listening."""

        def patience(answers: list[Answer]) -> float:
            finished = {answer.runner for answer in answers if answer.digest}
            known = self._runners.union(answer.runner for answer in answers)
            return _WAIT_FOR_MORE if finished and finished >= known else _WAIT_FOR_SILENT

        answers = await signals.ask_all(self._log, subjects.CODE, question, Answer, patience)
        return answers and list({answer.runner: answer for answer in answers}.values())
