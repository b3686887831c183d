"""Defines the time as the engine is given it."""

from datetime import datetime
from typing import NamedTuple

NEVER = float("inf")


class Moment(NamedTuple):
    # What is stored uses the wall clock. Limits use the monotonic one, which nobody can set.
    time: datetime
    clock: float
