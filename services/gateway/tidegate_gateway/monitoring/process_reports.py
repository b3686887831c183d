"""Asks every running process for its metrics."""

from tidegate.model import subjects
from tidegate.service.metrics import Report
from tidegate.service.settings import SERVICES
from tidegate.store import signals
from tidegate.store.log import Log
from tidegate.store.signals import ReportWanted

# The number of processes is unknown, so collecting ends after this many seconds of silence.
_WAIT_FOR_MISSING, _WAIT_FOR_MORE = 1.5, 0.1


async def take(log: Log) -> list[Report]:
    return await signals.ask_all(log, subjects.REPORTS, ReportWanted(), Report, _patience) or []


def _patience(reports: list[Report]) -> float:
    all_answered = {report.service for report in reports} >= set(SERVICES)
    return _WAIT_FOR_MORE if all_answered else _WAIT_FOR_MISSING
