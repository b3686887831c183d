"""Signals the runners after a write, and joins the signals for a queue that is written often.

Waking a runner and its worker costs more than a short cycle does. So a steady stream of deliveries
is taken in small groups, while a lone one, and one whose sender waits for the flow, starts at once.
"""

import asyncio
import time

from tidegate.model import subjects
from tidegate.service.life_cycle import Service
from tidegate.store import signals

_PERIOD_SECONDS = 0.05
# A queue's signals are put off once it has been written this often within that time.
_OFTEN = 3


class Pace:
    """Counts each queue's writes in periods, and says which signals wait for the period's end."""

    def __init__(self) -> None:
        self._writes: dict[str, int] = {}
        self._steady: set[str] = set()
        self.ends_at = 0.0

    def waits(self, queue: str, now: float) -> bool:
        if now >= self.ends_at:
            follows = now < self.ends_at + _PERIOD_SECONDS
            self._steady = {q for q, n in self._writes.items() if n >= _OFTEN and follows}
            self._writes, self.ends_at = {}, (self.ends_at if follows else now) + _PERIOD_SECONDS
        self._writes[queue] = self._writes.get(queue, 0) + 1
        return queue in self._steady


class Wakes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._pace = Pace()
        self._put_off: set[str] = set()

    async def written(self, queues: set[str]) -> None:
        catalog, now, at_once = self._service.catalog.current, time.monotonic(), []
        for queue in filter(catalog.active_lanes, queues):
            webhook = catalog.webhooks_by_id.get(subjects.queue_owner(queue))
            if webhook and webhook.definition.reply != "flow" and self._pace.waits(queue, now):
                if not self._put_off:
                    self._service.spawn(self._send_after(self._pace.ends_at - now))
                self._put_off.add(queue)
            else:
                at_once.append(queue)
        await signals.wake(self._service.log, *at_once)

    async def _send_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        queues, self._put_off = self._put_off, set()
        await signals.wake(self._service.log, *queues)
