"""Runs one cycle: applies the steps to one trigger, and then commits or rolls back.

A cycle is a generator. It yields each call that it wants made, and is sent the result or thrown
the error. So one cycle serves a test, a worker that it has to itself, and a worker that it shares.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, TypeVar

from tidegate.bodies.flow_responses import Response
from tidegate.context import Callback, Context

T = TypeVar("T")


class Call(NamedTuple):
    # If this returns an awaitable, that is awaited too.
    function: Callable[[], object]
    # It is the user's sync code, which must keep off an event loop that other cycles share.
    blocks: bool = False
    # Only a step is interrupted, so that a commit which has begun can end.
    is_step: bool = False


Calls = Generator[Call, Any, T]


class Host(NamedTuple):
    """Holds the callbacks that differ between a worker and a test."""

    # These two get a step's number, from 1.
    step_begins: Callable[[int], None]
    step_ends: Callable[[int], None]
    respond: Callable[[Response], None]
    # This is called with the error that ends the cycle, before the rollback.
    failed: Callable[[BaseException], None]
    rollback_failed: Callable[[BaseException], None]


def run(
    context: Context, steps: Sequence[Call], host: Host, *, auto_commit: bool = False
) -> Calls[None]:
    try:
        for number, step in enumerate(steps, 1):
            host.step_begins(number)
            try:
                context.results.append((yield step))
            except SystemExit as leaving:
                context.results.append(_unless_clean(leaving))
            finally:
                host.step_ends(number)
            if auto_commit or number == len(steps):
                while context.commits:
                    yield from _call_back(context.commits.pop(0))
                context.rollbacks.clear()
                if response := context.response:
                    context.response = None
                    host.respond(response)
    except BaseException as failure:
        host.failed(failure)
        while context.rollbacks:
            try:
                yield from _call_back(context.rollbacks.pop())
            except BaseException as further:
                host.rollback_failed(further)


def _call_back(callback: Callback) -> Calls[None]:
    try:
        yield Call(callback, not iscoroutinefunction(callback))
    except SystemExit as leaving:
        _unless_clean(leaving)
    except StopIteration as failure:
        # Python would turn this into an error about generators, which the user has not written.
        raise RuntimeError("StopIteration") from failure


def _unless_clean(leaving: SystemExit) -> object:
    """A command-line function ends with `sys.exit(0)` when all went well."""
    if leaving.code not in (0, None):
        raise leaving
    return None


def drive(calls: Calls[None], make: Callable[[Call], object]) -> None:
    """Runs a cycle to its end on the calling thread."""
    resume: Callable[[], Call] = partial(calls.send, None)
    while True:
        try:
            call = resume()
        except StopIteration:
            return
        try:
            resume = partial(calls.send, make(call))
        except BaseException as failure:
            resume = partial(calls.throw, failure)
