"""Tells a step's events and state that they are used within a call of `ctx.once`.

A call that comes from the journal does not run, and so would neither emit nor change the state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, NoReturn


class OnceCall:
    def __init__(self) -> None:
        self._lent: dict[str, Any] | None = None
        self._was = ""
        self._refuse: Callable[[], NoReturn] | None = None

    def lend(self, state: dict[str, Any], refuse: Callable[[], NoReturn]) -> dict[str, Any]:
        """Only a copy tells this call's changes from those of other tasks and threads."""
        if self._lent is None:
            self._lent = deepcopy(state)
            self._was, self._refuse = repr(self._lent), refuse
        return self._lent

    def check(self) -> None:
        if self._refuse and repr(self._lent) != self._was:
            self._refuse()


current: ContextVar[OnceCall | None] = ContextVar("once_call", default=None)


@contextmanager
def calling(call: OnceCall) -> Iterator[None]:
    token = current.set(call)
    try:
        yield
    finally:
        current.reset(token)
    call.check()
