"""The ways in which a call to the broker can fail, and two helpers that handle them."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import ParamSpec, TypeVar

import nats.errors

P = ParamSpec("P")
T = TypeVar("T")


class Unavailable(Exception):
    """The broker gave no answer. An append may or may not have been stored."""


class NotDone(Unavailable):
    """The call failed, and it is certain that this call had no effect."""


class WriteFailed(NotDone):
    """The broker could not write to its disk. The message is the system's, without the path."""


class CannotRead(NotDone):
    """The work cannot go on, because it needs an event that this release cannot decode."""

    def __init__(self, subject: str, seq: int, cause: str, advice: str) -> None:
        super().__init__(f"event {seq} on {subject} cannot be read: {cause}")
        self.subject = subject
        self.advice = advice


class InProcess(NotDone):
    """A cluster is still replicating a message with this id."""


class RepeatInBatch(NotDone):
    """A batch was refused, because one of its messages has an id that was stored before."""


class OtherLog(ConnectionError):
    """The broker has come back without what this process has read from it."""


class Conflict(Exception):
    """Someone else appended first, or an earlier try of this very append succeeded."""


class Duplicate(Exception):
    """A message with this id was stored before, at `seq`."""

    def __init__(self, seq: int) -> None:
        self.seq = seq


@contextlib.contextmanager
def as_unavailable() -> Iterator[None]:
    """Turns the errors of nats-py into Unavailable, so that no caller has to know them."""
    try:
        yield
    except nats.errors.Error as error:
        raise Unavailable(getattr(error, "description", None) or str(error)) from error


def again_on_conflict(change: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
    """Repeats a function that loads, decides and appends, until no other append came between."""

    async def repeated(*arguments: P.args, **named: P.kwargs) -> T:
        while True:
            with contextlib.suppress(Conflict):
                return await change(*arguments, **named)

    return repeated
