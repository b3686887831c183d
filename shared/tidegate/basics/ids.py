"""Generates the ids of triggers, runs, flows and webhooks."""

import os

from tidegate.basics import wall_clock

# Randomness is drawn in bulk, because each system call hands the GIL to the HTTP server's thread.
_random: list[str] = []
os.register_at_fork(after_in_child=_random.clear)


def new_id() -> str:
    """Joins 48 bits of time, which keep the projection's indexes compact, to 80 random bits."""
    while True:
        try:
            return f"{int(1000 * wall_clock.seconds()):012x}{_random.pop()}"
        except IndexError:
            _random.extend(os.urandom(2560).hex(" ", 10).split())


def made_at(identifier: str) -> float:
    return int(identifier[:12], 16) / 1000


def short_id() -> str:
    """Returns an id that only has to be unique. It is short because NATS subjects repeat it."""
    return os.urandom(8).hex()
