"""Defines how a cycle asks for its calls to be made.

A cycle is a generator. It yields each call that it wants made, and is sent the result or thrown
the error. So one cycle serves a test, a worker that it has to itself, and a worker that it shares.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Call(NamedTuple):
    # If this returns an awaitable, that is awaited too.
    function: Callable[[], object]
    # It is the user's sync code, which must keep off an event loop that other cycles share.
    blocks: bool = False
    # Only a step is interrupted, so that a commit which has begun can end.
    is_step: bool = False


Calls = Generator[Call, Any, T]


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
