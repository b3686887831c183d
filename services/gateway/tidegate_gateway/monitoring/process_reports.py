"""Asks every running process for its metrics."""

from collections import Counter

from tidegate.model import subjects
from tidegate.service.life_cycle import Service
from tidegate.service.metrics import Report
from tidegate.service.settings import SERVICES
from tidegate.store import signals
from tidegate.store.signals import ReportWanted

# Further processes can run elsewhere, so collecting ends after this many seconds of silence.
_WAIT_FOR_MISSING, _WAIT_FOR_MORE = 1.5, 0.1


async def take(asker: Service) -> list[Report]:
    expected = Counter(asker.settings.copies or SERVICES)

    def patience(reports: list[Report]) -> float:
        all_answered = Counter(report.service for report in reports) >= expected
        return _WAIT_FOR_MORE if all_answered else _WAIT_FOR_MISSING

    ask = signals.ask_all(asker.log, subjects.REPORTS, ReportWanted(), Report, patience)
    return await ask or []
