"""Notes how a window has changed, and works out what the lane must store of that."""

from bisect import bisect_right
from collections.abc import Mapping

from tidegate.model.events import Unfinished
from tidegate_runner.engine.key import Key

_FEW_KEYS = 1000


class Progress:
    def __init__(self, keys: Mapping[str, Key], read: int) -> None:
        self._keys = keys
        # Only this much of `read` is stored, so that triggers read ahead need no entries.
        self.settled = read
        # The entries of these keys may differ from the stored ones.
        self.changed: set[str] = set()
        # This is set when triggers were passed without an outcome, which is also worth storing.
        self.moved = False
        # This many triggers have been passed since the place was last worked out.
        self.passed = 0
        self._place = 0

    def positions(self, read: int) -> tuple[int, int]:
        """Returns the place and the `read` to store."""
        # An earlier place is true as well, so among many keys it is not worked out each time.
        if not self._place or len(self._keys) <= _FEW_KEYS + 10 * self.passed:
            firsts = (key.first for key in self._keys.values() if key.seqs or key.unknown)
            self._place, self.passed = min(firsts, default=read + 1) - 1, 0
            self.settled = max(self.settled, self._place)
        return self._place, self.settled

    def changes(self, stored: Mapping[str, Unfinished]) -> dict[str, Unfinished | None]:
        """Returns what makes the stored table true up to the `read` of `positions`."""
        changed, self.changed, self.moved = self.changed, set(), False
        entries = ((name, self._entry(self._keys.get(name))) for name in changed)
        return {name: entry for name, entry in entries if entry != stored.get(name)}

    def _entry(self, key: Key | None) -> Unfinished | None:
        if key is None or not (key.seqs or key.unknown):
            return None
        if key.last <= self.settled:
            count = len(key.seqs) + key.unknown
            return Unfinished(key.first, key.last, count, key.failure, bool(key.seqs))
        # Its entry will change again as `read` moves on.
        self.changed.add(key.name)
        count = bisect_right(key.seqs, self.settled)
        return Unfinished(key.first, key.seqs[count - 1], count, key.failure) if count else None
