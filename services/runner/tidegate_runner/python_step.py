"""Loads and calls users' Python functions."""

import asyncio
import contextlib
import importlib
import os
from collections.abc import Awaitable, Callable
from functools import cache
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any

from tidegate.context import Context
from tidegate.faults import suggest
from tidegate_runner import project_imports
from tidegate_runner.interruption import Interrupted
from tidegate_runner.values import StepFailed


@cache
def load(target: str) -> Callable[[Context], object]:
    module_name, _, name = target.partition(":")
    module = importlib.import_module(project_imports.name_of(module_name))
    function: Callable[[Context], object] | None = getattr(module, name, None)
    if not callable(function):
        raise StepFailed(f'{module_name} has no function "{name}"{suggest(name, dir(module))}')
    if isgeneratorfunction(function) or isasyncgenfunction(function):
        raise StepFailed(f"{target} yields, so calling it would do nothing")
    return function


def call(function: Callable[..., object], *arguments: object) -> object:
    """A forked child ends where it leaves the function, or it would go on as a second worker."""
    worker, code = os.getpid(), 1
    try:
        result, code = function(*arguments), 0
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise
    finally:
        if os.getpid() != worker:
            os._exit(code)
    return result


def _loop() -> asyncio.AbstractEventLoop:
    if _kept_loop().is_closed():
        _kept_loop.cache_clear()
    return _kept_loop()


@cache
def _kept_loop() -> asyncio.AbstractEventLoop:
    # One for the worker's whole life, so that steps can keep connections between cycles.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def settle(result: Any) -> Any:
    """The result of a call, awaited if it is async."""
    if result is None or not isinstance(result, Awaitable):
        return result
    task = asyncio.ensure_future(result, loop=_loop())
    try:
        return _loop().run_until_complete(task)
    except Interrupted:
        if task.cancel():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                _loop().run_until_complete(task)
        raise
