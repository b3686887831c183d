"""Tells a step's events and state that they are used within a call of `ctx.once`.

A call that comes from the journal does not run, and so would neither emit nor change the state.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

from tidegate.steps.errors import BadInput

CHANGES_STATE = "ctx.state is changed within ctx.once, which a retry would leave out"


class OnceCall:
    def __init__(self) -> None:
        self._lent: dict[str, Any] | None = None
        self._was = ""

    def lend(self, state: dict[str, Any]) -> dict[str, Any]:
        """Only a copy tells this call's changes from those of other tasks and threads."""
        if self._lent is None:
            self._lent = deepcopy(state)
            self._was = repr(self._lent)
        return self._lent

    def check(self) -> None:
        if self._lent is not None and repr(self._lent) != self._was:
            raise BadInput(CHANGES_STATE)


current: ContextVar[OnceCall | None] = ContextVar("once_call", default=None)


@contextmanager
def calling() -> Iterator[None]:
    token = current.set(call := OnceCall())
    try:
        yield
    finally:
        current.reset(token)
    call.check()
