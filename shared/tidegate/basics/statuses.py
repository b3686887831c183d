"""Defines the statuses of triggers and runs, and how several combine into one."""

from collections.abc import Iterable
from enum import StrEnum


class Status(StrEnum):
    SCHEDULED = "SCHEDULED"
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    SUCCESS = "SUCCESS"
    WARNING = "WARNING"
    ERROR = "ERROR"
    SKIPPED = "SKIPPED"
    ERROR_SKIP = "ERROR_SKIP"
    CANCELLED = "CANCELLED"

    @property
    def final(self) -> bool:
        return self not in _OPEN


SUCCEEDED = (Status.SUCCESS, Status.WARNING)
_OPEN = (Status.SCHEDULED, Status.QUEUED, Status.RUNNING)
_FAILED = (Status.ERROR, Status.ERROR_SKIP, Status.CANCELLED)
_WORST_FIRST = (*_OPEN, *_FAILED, Status.WARNING, Status.SUCCESS, Status.SKIPPED)


def worst(statuses: Iterable[Status]) -> Status:
    """Returns the least advanced status or, if all are final, the worst."""
    return min(statuses, key=_WORST_FIRST.index)
