"""The latest refusals of each webhook. They stay in memory: a refusal stores nothing."""

from collections import defaultdict, deque
from datetime import UTC, datetime

from tidegate.replies import Refusal

KEPT = 20


class Refusals:
    def __init__(self) -> None:
        self._recent: dict[str, deque[Refusal]] = defaultdict(lambda: deque(maxlen=KEPT))

    def note(self, webhook_id: str, status: int, reason: str) -> None:
        recent, count = self._recent[webhook_id], 1
        if recent and (recent[0].status, recent[0].reason) == (status, reason):
            count += recent.popleft().count
        recent.appendleft(Refusal(datetime.now(UTC), status, reason, count))

    def of(self, webhook_id: str) -> list[Refusal]:
        return list(self._recent.get(webhook_id, ()))
