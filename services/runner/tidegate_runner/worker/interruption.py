"""Lets the runner break into a step, so that rollback can run before the worker is killed."""

import signal
import threading

from tidegate_runner.protocol import INTERRUPT


class Interrupted(KeyboardInterrupt):
    """It is a KeyboardInterrupt because neither `except Exception` nor asyncio swallows one."""


class _State:
    requested = False
    in_step = False
    shields = 0


def install() -> None:
    def handle(_number: int, _frame: object) -> None:
        _State.requested = True
        _raise_if_due()

    signal.signal(INTERRUPT, handle)


def reset() -> None:
    """Forgets a stray signal. It was not the runner's, which kills a worker that it interrupts."""
    _State.requested = False


def requested() -> bool:
    return _State.requested


def _raise_if_due() -> None:
    if _State.requested and _State.in_step and not _State.shields:
        _State.in_step = False
        raise Interrupted


class _Interruptible:
    def __enter__(self) -> None:
        _State.in_step = True
        _raise_if_due()

    def __exit__(self, failure: object, *_: object) -> None:
        _State.in_step = False
        # A bare `except:` in the step does not undo the interruption.
        if _State.requested and failure is None:
            raise Interrupted


class _Shielded:
    """Delays an interruption that would otherwise leave half a message in the pipe."""

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            _State.shields += 1

    def __exit__(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            _State.shields -= 1
            _raise_if_due()


interruptible = _Interruptible()
shielded = _Shielded()
