"""Decides when a flow whose Python has failed gets fresh workers.

The cause may lie in the process, such as a dead connection in a module, where no retry gets past.
"""

from typing import NamedTuple

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


class _Renewal(NamedTuple):
    at: float
    # The next renewal comes no sooner, as a flow that always fails would keep starting workers.
    pause: float


class Renewals:
    def __init__(self) -> None:
        self._last: dict[str, _Renewal] = {}
        self._owed: set[str] = set()

    def failed(self, flow_id: str) -> None:
        self._owed.add(flow_id)

    def fresh_since(self, flow_id: str, now: float) -> float:
        """A worker that had run the flow before the returned time must not run it again."""
        last = self._last.get(flow_id)
        if flow_id in self._owed and not (last and now < last.at + last.pause):
            self._owed.discard(flow_id)
            calm = last is None or now - last.at > 5 * _LONGEST_PAUSE
            pause = _FIRST_PAUSE if calm or not last else min(2 * last.pause, _LONGEST_PAUSE)
            last = self._last[flow_id] = _Renewal(now, pause)
        return last.at if last else float("-inf")
