"""Reads a key's value from its trigger's stored request, since the log has only the key's hash."""

import asyncio

from tidegate.model import keys
from tidegate.store.log import Log
from tidegate.store.objects import Gone, Objects
from tidegate_gateway.actions.replays import key_value, trigger_at

MAX_LENGTH = 1000
_KEPT = 2 * keys.MAX_HELD


class KeyValues:
    """Remembers what it has read, as an open console asks for the same keys again and again."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, tuple[str, ...]], str | None] = {}
        # This keeps only one large body in memory at a time.
        self._reading = asyncio.Lock()

    async def of(
        self, log: Log, seq: int, trigger_id: str, selectors: tuple[str, ...]
    ) -> str | None:
        name = (trigger_id, selectors)
        async with self._reading:
            if name not in self._known:
                if len(self._known) >= _KEPT:
                    del self._known[next(iter(self._known))]
                self._known[name] = await _read(log, seq, trigger_id, selectors)
            return self._known[name]


async def _read(log: Log, seq: int, trigger_id: str, selectors: tuple[str, ...]) -> str | None:
    try:
        event = await trigger_at(log, seq)
        if event.object is None:
            value = key_value(event, event.body, selectors)
        else:
            body = await Objects(log).get(event.object)
            value = await asyncio.to_thread(key_value, event, body, selectors)
    except Gone:
        return None
    return value and value[:MAX_LENGTH].encode(errors="replace").decode()
