"""Keeps each webhook's latest refusals, which gateways exchange as shared values once a second."""

import asyncio
import contextlib
from collections import defaultdict, deque
from functools import partial
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from tidegate.basics import wall_clock
from tidegate.basics.ids import short_id
from tidegate.model import subjects
from tidegate.replies import Refusal
from tidegate.store import streams
from tidegate.store.errors import Unavailable
from tidegate.store.log import Log
from tidegate.store.troubles import persist

KEPT = 20


class RefusalHistory:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._gateway = short_id()
        self._recent: dict[str, deque[Refusal]] = defaultdict(lambda: deque(maxlen=KEPT))
        self._unshared: set[str] = set()

    def note(self, webhook_id: str, status: int, reason: str) -> None:
        recent, count, reason = self._recent[webhook_id], 1, reason[:300]
        # Each reason has one entry, so that frequent ones do not push out the rest.
        if same := next((r for r in recent if (r.status, r.reason) == (status, reason)), None):
            recent.remove(same)
            count += same.count
        recent.appendleft(Refusal(wall_clock.now(), status, reason, count))
        self._unshared.add(webhook_id)

    async def share_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            unshared, self._unshared = self._unshared, set()
            for webhook_id in unshared:
                await persist("share refusals", partial(self._share, webhook_id))

    async def _share(self, webhook_id: str) -> None:
        subject = subjects.shared_value("refusals", f"{webhook_id}.{self._gateway}")
        await self._log.store(subject, msgspec.json.encode(list(self._recent[webhook_id])))

    async def of(self, webhook_id: str = "*") -> dict[str, list[Refusal]]:
        """Returns refusals by webhook id, newest first, and only its own if the broker is away."""
        found = defaultdict(list, {key: list(recent) for key, recent in self._recent.items()})
        with contextlib.suppress(Unavailable):
            pattern = subjects.shared_value("refusals", f"{webhook_id}.*")
            async for entry in self._log.read_all(streams.SHARED_VALUES, pattern):
                *_, owner, gateway = entry.subject.split(".")
                if gateway != self._gateway:
                    found[owner] += msgspec.json.decode(entry.data, type=list[Refusal])
        return {key: _by_reason(items) for key, items in found.items()}


def _by_reason(refusals: list[Refusal]) -> list[Refusal]:
    """Adds up what several gateways have counted for one reason, and puts the newest first."""
    sums: dict[tuple[int, str], Refusal] = {}
    for one in sorted(refusals, key=attrgetter("time"), reverse=True):
        newest = sums.get((one.status, one.reason))
        sums[one.status, one.reason] = (
            replace(newest, count=newest.count + one.count) if newest else one
        )
    return list(sums.values())[:KEPT]
