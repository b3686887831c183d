"""Runs a command step's program without a shell. It writes to the worker's own output."""

import os
import signal
import subprocess

from tidegate.basics.units import KIB
from tidegate.context import Context
from tidegate.steps.errors import StepFailed
from tidegate.steps.scope import Scope

# Linux refuses one entry over 128 KiB, and the whole environment has a limit too.
MAX_ENVIRONMENT_VALUE = 64 * KIB
# The environment is copied at start, so that commands do not see what Python steps add to it.
_INHERITED = dict(os.environ)


def run(command: list[str], context: Context, scope: Scope) -> None:
    argv = [scope.fill(item) for item in command]
    try:
        environment = _environment(context, scope)
        code = subprocess.run(argv, input=context.trigger.body, env=environment).returncode
    except OSError as error:
        raise StepFailed(f"cannot run {argv[0]}: {error.strerror}") from None
    except ValueError as error:
        raise StepFailed(f"cannot run {argv[0]}: {error}") from None
    if code:
        raise StepFailed(describe_exit(code))


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def _environment(context: Context, scope: Scope) -> dict[str, str]:
    environment = _INHERITED | {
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
