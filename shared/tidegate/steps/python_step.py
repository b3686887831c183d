"""Loads and calls users' Python functions."""

import asyncio
import contextlib
import importlib
import os
from collections.abc import Awaitable, Callable
from functools import cache
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any

from tidegate.basics.errors import suggest
from tidegate.context import Context
from tidegate.steps.errors import StepFailed

Loop = Callable[[], asyncio.AbstractEventLoop]


def load(target: str, module_name: Callable[[str], str]) -> Callable[[Context], object]:
    written, _, name = target.partition(":")
    module = importlib.import_module(module_name(written))
    function: Callable[[Context], object] | None = getattr(module, name, None)
    if not callable(function):
        raise StepFailed(f'{written} has no function "{name}"{suggest(name, dir(module))}')
    if isgeneratorfunction(function) or isasyncgenfunction(function):
        raise StepFailed(f"{target} yields, so calling it would do nothing")
    return function


def call(function: Callable[..., object], *arguments: object) -> object:
    """Calls the function. A child that it forks then exits, so as not to be a second worker."""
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


def kept_loop() -> asyncio.AbstractEventLoop:
    """Returns the process's lasting event loop, so that steps keep connections between cycles."""
    if _new_loop().is_closed():
        _new_loop.cache_clear()
    return _new_loop()


def loop_if_any() -> asyncio.AbstractEventLoop | None:
    return _new_loop() if _new_loop.cache_info().currsize else None


@cache
def _new_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def settle(result: Any, loop: Loop) -> Any:
    """Returns the result of a call, after running it on the loop if it is awaitable."""
    if result is None or not isinstance(result, Awaitable):
        return result
    task = asyncio.ensure_future(result, loop=loop())
    try:
        return loop().run_until_complete(task)
    except KeyboardInterrupt:
        if task.cancel():
            with contextlib.suppress(asyncio.CancelledError, Exception):
                loop().run_until_complete(task)
        raise
