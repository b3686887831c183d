"""Lets a supervisor tell a service that hangs from one that works, without the broker."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

_VARIABLE = "TIDEGATE_PULSE"
_BEAT_SECONDS = 1.0
# Beats are counted, not timed, so a machine that has slept does not look like a service that hangs.
_MOST_MISSED = 60


class Pulse(NamedTuple):
    """The child gets the descriptor `writing`, and the `environment` that names it."""

    reading: int
    writing: int

    @property
    def environment(self) -> dict[str, str]:
        return {_VARIABLE: str(self.writing)}

    async def until_silent(self) -> None:
        missed = 0
        while missed < _MOST_MISSED:
            await asyncio.sleep(_BEAT_SECONDS)
            missed += 1
            with contextlib.suppress(BlockingIOError):
                os.read(self.reading, 4096)
                missed = 0


@contextlib.contextmanager
def opened() -> Iterator[Pulse]:
    pulse = Pulse(*os.pipe())
    try:
        for descriptor in pulse:
            os.set_blocking(descriptor, False)
        yield pulse
    finally:
        for descriptor in pulse:
            os.close(descriptor)


def keep_beating() -> None:
    """Beats for as long as the event loop turns, if a supervisor has asked for that."""

    def beat(descriptor: int) -> None:
        with contextlib.suppress(OSError):
            os.write(descriptor, b".")
        asyncio.get_running_loop().call_later(_BEAT_SECONDS, beat, descriptor)

    if given := os.environ.pop(_VARIABLE, None):
        os.set_inheritable(int(given), False)
        beat(int(given))
