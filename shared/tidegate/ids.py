"""Ids of triggers, runs, flows and webhooks."""

import os
import time


def new_id() -> str:
    """48 bits of time, which keep the projection's indexes compact, and 80 random bits."""
    return f"{time.time_ns() // 1_000_000:012x}{os.urandom(10).hex()}"


def short_id() -> str:
    """For ids that stand in every subject and need only never repeat."""
    return os.urandom(8).hex()
