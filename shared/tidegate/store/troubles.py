"""Tracks the troubles that hold work up in this process, and retries work until they pass.

A trouble is logged when it begins and when it ends. While it lasts, the process tells the gateways,
which show it in the doctor, in `/readyz` and in a trigger's `waitingFor`.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import structlog
from msgspec import Struct

from tidegate.store.errors import CannotRead, Unavailable

T = TypeVar("T")

logger = structlog.get_logger()

RETRY_PAUSE = 0.2
# Shorter troubles are not reported, since any election or restart of the broker causes them.
_LASTING_SECONDS = 1.0
# A try that has lasted longer than any request to the broker has got past its trouble.
_UNDER_WAY_SECONDS = 3.0
_LOOK_AT_THE_BROKER = "look at the broker's own log; work resumes by itself"


class Trouble(Struct, frozen=True, omit_defaults=True):
    # This says what cannot be done, as in "cannot record a run".
    what: str
    cause: str
    advice: str = _LOOK_AT_THE_BROKER
    holds_triggers: bool = False
    # This names a queue or lane if only its triggers are held up.
    subject: str | None = None

    def __str__(self) -> str:
        return f"{self.what}: {self.cause}"


# Thousands of lanes can meet the same trouble, which is still one trouble.
_holders: Counter[Trouble] = Counter()
_since: dict[Trouble, float] = {}


class Holdup(AbstractContextManager["Holdup"]):
    """Holds the current trouble of one job, if any. Leaving a `with` block ends the trouble."""

    def __init__(self) -> None:
        self._trouble: Trouble | None = None

    def __exit__(self, failure: object, *_: object) -> None:
        # A job that is cancelled, as at shutdown, has not got past its trouble.
        self.set(None, passed=failure is not asyncio.CancelledError)

    def set(self, trouble: Trouble | None, *, passed: bool = True) -> None:
        before, self._trouble = self._trouble, trouble
        if trouble:
            if not _is_known(trouble.cause):
                logger.warning("work_held_up", what=trouble.what, cause=trouble.cause)
            _holders[trouble] += 1
            # A job whose cause has changed has been held up all along.
            _since.setdefault(trouble, _since[before] if before else time.monotonic())
        if before:
            _holders[before] -= 1
            if not _holders[before]:
                del _holders[before], _since[before]
                if passed and not (trouble or _is_known(before.cause)):
                    logger.info("holdup_ended", cause=before.cause)


def _is_known(cause: str) -> bool:
    """An outage holds up every job with the same cause, which is logged only once."""
    return any(trouble.cause == cause for trouble in _since)


def lasting() -> list[Trouble]:
    long_ago = time.monotonic() - _LASTING_SECONDS
    return [trouble for trouble, since in list(_since.items()) if since < long_ago]


async def persist(
    doing: str, attempt: Callable[[], Awaitable[T]], *, holds_triggers: bool = False
) -> T:
    """Tries until the broker lets it succeed. `doing` completes the words "cannot ..."."""
    try:
        return await attempt()
    except Unavailable as error:
        trouble = _trouble(doing, error, holds_triggers)
    with Holdup() as holdup:
        while True:
            holdup.set(trouble)
            await asyncio.sleep(RETRY_PAUSE)
            timer = asyncio.get_running_loop().call_later(_UNDER_WAY_SECONDS, holdup.set, None)
            try:
                return await attempt()
            except Unavailable as error:
                trouble = _trouble(doing, error, holds_triggers)
            finally:
                timer.cancel()


def _trouble(doing: str, error: Unavailable, holds_triggers: bool) -> Trouble:
    if isinstance(error, CannotRead):
        return Trouble(f"cannot {doing}", str(error), error.advice, holds_triggers, error.subject)
    return Trouble(f"cannot {doing}", str(error), holds_triggers=holds_triggers)
