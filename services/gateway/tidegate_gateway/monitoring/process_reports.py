"""Asks every running process for its metrics."""

from tidegate.model import subjects
from tidegate.service.metrics import Report
from tidegate.service.settings import SERVICES
from tidegate.store import signals
from tidegate.store.log import Log
from tidegate.store.signals import ReportWanted

# No one knows how many will answer: so long for a missing service, so long for one more replica.
_PATIENCE, _QUIET = 1.5, 0.1


async def take(log: Log) -> list[Report]:
    return await signals.ask_all(log, subjects.REPORTS, ReportWanted(), Report, _patience) or []


def _patience(reports: list[Report]) -> float:
    return _QUIET if {report.service for report in reports} >= set(SERVICES) else _PATIENCE
