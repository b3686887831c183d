"""Answers what gateways ask about Python code during an apply. No running work is touched."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator, Mapping

import msgspec
import structlog

from tidegate.basics.processes import kill_tree
from tidegate.basics.units import MIB
from tidegate.model.code_questions import (
    PULSE_SECONDS,
    Answer,
    ImportFailure,
    LoadCode,
    Question,
    TryImports,
)
from tidegate.project.secrets import names_in_environment, step_environment
from tidegate.service.life_cycle import Service
from tidegate.service.warden import Warden
from tidegate.steps.command_step import describe_exit
from tidegate.store.errors import Unavailable
from tidegate_runner.masks import Masks
from tidegate_runner.pool.codebase import Code, Codebase
from tidegate_runner.presence import Presence
from tidegate_runner.protocol import clean

logger = structlog.get_logger()

IMPORT_SECONDS = 30.0
_TRIALS_AT_ONCE = 2
# These limits keep an answer small enough for one message.
_MAX_FAILURES, _MAX_ERROR = 20, 2000


class CodeAnswers:
    def __init__(
        self, service: Service, presence: Presence, codebase: Codebase, masks: Masks
    ) -> None:
        self._service = service
        self._presence = presence
        self._codebase = codebase
        self._masks = masks
        self._trials = asyncio.Semaphore(_TRIALS_AT_ONCE)

    async def on_question(self, question: Question) -> AsyncIterator[Answer]:
        working = asyncio.create_task(self._answer(question))
        while not working.done():
            yield Answer(self._presence.id)
            await asyncio.wait([working], timeout=PULSE_SECONDS)
        if answer := working.result():
            yield answer

    async def _answer(self, question: Question) -> Answer | None:
        """Returns None if the code or the catalog cannot be read, which the gateway reports."""
        catalog, failures = self._service.catalog, []
        await catalog.loaded.wait()
        try:
            if isinstance(question, LoadCode):
                await catalog.at_least(question.revision)
                code = await self._codebase.catch_up()
            else:
                async with self._trials:
                    code = await self._codebase.read()
                    failures = await self._import_failures(code, question)
        except (OSError, Unavailable, msgspec.DecodeError) as error:
            logger.error("code_question_failed", error=str(error))
            return None
        where = clean(f"{socket.gethostname()}:{code.folder}")
        return Answer(self._presence.id, code.digest, where, failures)

    async def _import_failures(self, code: Code, question: TryImports) -> list[ImportFailure]:
        if not question.functions:
            return []
        secrets = self._service.catalog.current.secrets.union(question.secrets)
        environment = step_environment(names_in_environment(secrets))
        # Without a lease, the warden would kill the trial's process as soon as it started.
        await self._presence.leased.wait()
        failures = await try_imports(code, question.functions, environment, self._presence.warden)
        mask = self._masks.covering(secrets)
        return [
            ImportFailure(one.function, mask(one.error)[:_MAX_ERROR], one.timed_out)
            for one in failures[:_MAX_FAILURES]
        ]


async def try_imports(
    code: Code,
    functions: list[str],
    environment: Mapping[str, str],
    warden: Warden,
    seconds: float = IMPORT_SECONDS,
) -> list[ImportFailure]:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "tidegate_runner.worker.import_trial", str(code.descriptor)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        # What a module prints may hold a secret.
        stderr=asyncio.subprocess.DEVNULL,
        limit=MIB,
        cwd=code.folder,
        env=environment,
        pass_fds=[code.descriptor],
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    warden.watch(process.pid)
    failures, function = [], functions[0]

    def failed(error: str, *, timed_out: bool = False) -> None:
        failures.append(ImportFailure(function, f"cannot import {function}: {error}", timed_out))

    try:
        async with asyncio.timeout(seconds):
            process.stdin.write(msgspec.json.encode(functions) + b"\n")
            for function in functions:  # noqa: B007
                if not (line := await process.stdout.readline()):
                    failed(f"the process {describe_exit(await process.wait())}")
                    break
                if error := msgspec.json.decode(line):
                    failed(error)
    except TimeoutError:
        failed(f"the imports have not ended after {seconds:g} s", timed_out=True)
    finally:
        kill_tree(process.pid)
        warden.release(process.pid)
        process.stdin.close()
        await process.wait()
    return failures
