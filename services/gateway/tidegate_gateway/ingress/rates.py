"""Enforces `rate_limit` across gateways, each of which claims blocks of a second's allowance."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.store import shared_values
from tidegate.store.log import Log

# Blocks are small, because what a gateway claims and does not use is lost to the others.
_BLOCKS_PER_SECOND = 20


@dataclass
class _Allowance:
    second: int = 0
    left: int = 0
    used_up: bool = False
    claiming: asyncio.Lock = field(default_factory=asyncio.Lock)


class Rates:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._allowances: dict[str, _Allowance] = defaultdict(_Allowance)

    async def admit(self, webhook_id: str, limit: int) -> bool:
        own = self._allowances[webhook_id]
        async with own.claiming:
            now = int(wall_clock.seconds())
            if own.second != now or not (own.left or own.used_up):
                own.left = await self._claim(webhook_id, limit, now)
                own.second, own.used_up = now, own.left == 0
            admitted = own.left > 0
            own.left -= admitted
            return admitted

    async def _claim(self, webhook_id: str, limit: int, now: int) -> int:
        claimed = 0

        def claim(reading: shared_values.Reading) -> shared_values.Reading | None:
            nonlocal claimed
            # Another gateway's clock may be a little ahead, and its second then counts.
            second, used = reading if reading and now <= reading[0] <= now + 2 else (now, 0)
            claimed = max(int(min(max(limit // _BLOCKS_PER_SECOND, 1), limit - used)), 0)
            return (second, used + claimed) if claimed else None

        await shared_values.change(self._log, subjects.shared_value("rate", webhook_id), claim)
        return claimed
