"""Runs a command step's program without a shell."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from tidegate.basics.processes import kill_tree
from tidegate.basics.units import KIB, MIB
from tidegate.context import Context
from tidegate.steps import scripts
from tidegate.steps.errors import StepFailed
from tidegate.steps.scope import Scope

# Linux refuses one entry over 128 KiB, and the whole environment has a limit too.
MAX_ENVIRONMENT_VALUE = 64 * KIB


async def run(
    command: list[str],
    context: Context,
    scope: Scope,
    write: Callable[[bytes], None],
    inherited: Mapping[str, str],
) -> None:
    argv, body = [scope.fill(item) for item in command], context.forwarded.body
    with _pipe_to(write) as output:
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=asyncio.subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**inherited, **_environment(context, scope)},
                # In a group of its own, it can be killed without the commands of other cycles.
                process_group=0,
            )
        except OSError as error:
            cause = _script_fault(argv[0]) or error.strerror
            raise StepFailed(f"cannot run {argv[0]}: {cause}") from None
        except ValueError as error:
            raise StepFailed(f"cannot run {argv[0]}: {error}") from None
        try:
            assert process.stdin
            process.stdin.write(body)
            process.stdin.close()
            await process.wait()
        except BaseException:
            kill_tree(process.pid)
            raise
    if code := process.returncode:
        # With 126 and 127, env and shells say that they could not start a program.
        fault = _script_fault(argv[0]) if code in (126, 127) else None
        raise StepFailed(f"cannot run {argv[0]}: {fault}" if fault else describe_exit(code))


def _script_fault(program: str) -> str | None:
    found = shutil.which(program)
    fault = found and scripts.fault(Path(found))
    return f"it {fault}" if fault else None


@contextlib.contextmanager
def _pipe_to(write: Callable[[bytes], None]) -> Iterator[int]:
    """The pipe's end is not waited for, since a process in the background may keep it open."""
    loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
    os.set_blocking(reading, False)

    def pass_on() -> None:
        with contextlib.suppress(BlockingIOError):
            write(os.read(reading, MIB))

    loop.add_reader(reading, pass_on)
    try:
        yield writing
    finally:
        loop.remove_reader(reading)
        pass_on()
        os.close(reading)
        os.close(writing)


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def _environment(context: Context, scope: Scope) -> dict[str, str]:
    environment = {
        "TIDEGATE_TRIGGER_ID": context.trigger.id,
        "TIDEGATE_RUN_ID": context.run_id,
        "TIDEGATE_FLOW": context.flow,
        "TIDEGATE_ATTEMPT": str(context.attempt),
    }
    if context.traceparent:
        environment["TRACEPARENT"] = context.traceparent
    if context.tracestate:
        environment["TRACESTATE"] = context.tracestate
    for name, value in context.variables.items():
        if value is None:
            continue
        content = scope.text(name).encode(errors="backslashreplace")
        if len(content) > MAX_ENVIRONMENT_VALUE or b"\0" in content:
            environment[f"TIDEGATE_FILE_{name.upper()}"] = str(context.trigger.save(name, content))
        else:
            environment[f"TIDEGATE_VAR_{name.upper()}"] = os.fsdecode(content)
    return environment
