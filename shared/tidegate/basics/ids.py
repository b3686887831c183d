"""Ids of triggers, runs, flows and webhooks."""

import os
import time

# Drawn in bulk: each call to the system hands the interpreter to the HTTP server's thread.
_random: list[str] = []
os.register_at_fork(after_in_child=_random.clear)


def new_id() -> str:
    """48 bits of time, which keep the projection's indexes compact, and 80 random bits."""
    while True:
        try:
            return f"{time.time_ns() // 1_000_000:012x}{_random.pop()}"
        except IndexError:
            _random.extend(os.urandom(2560).hex(" ", 10).split())


def short_id() -> str:
    """For ids that stand in every subject and need only never repeat."""
    return os.urandom(8).hex()
