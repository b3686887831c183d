"""Counts the events that each topic has got since this gateway started, whoever added them."""

import threading
from collections import Counter

from tidegate.basics import wall_clock
from tidegate_gateway.projection.schema import BLOCK
from tidegate_gateway.projection.snapshot import Snapshot

# A replay or the end of a pause adds a trigger to the topic's queue, but no event.
_NEW_EVENTS = (
    "SELECT webhook, count(*) FROM triggers WHERE seq > ? AND seq <= ? AND received_at >= ?"
    " AND kind = 'topic' AND leg = 0 AND replay_of IS NULL GROUP BY webhook"
)
_START = f"SELECT coalesce(min(block) * {BLOCK} - 1, ?) FROM blocks WHERE latest >= ?"


class TopicCounts:
    def __init__(self) -> None:
        self._began = wall_clock.seconds()
        self._counted_to = 0
        self._counts = Counter[str]()
        self._counting = threading.Lock()

    def of_all(self, view: Snapshot) -> dict[str, int]:
        """Reads only the triggers that have come since the last call."""
        if not view.catalog.topics:
            return {}
        with self._counting:
            (last,) = view.db.execute("SELECT coalesce(max(seq), 0) FROM triggers").fetchone()
            after = self._counted_to or view.db.execute(_START, (last, self._began)).fetchone()[0]
            rows = view.db.execute(_NEW_EVENTS, (after, last, self._began))
            self._counts.update(dict(rows))
            self._counted_to = max(self._counted_to, last)
            return {name: self._counts[name] for name in view.catalog.topics}
