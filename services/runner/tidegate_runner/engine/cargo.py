"""Gathers what must be stored in one batch with a lane's next outcomes, on other subjects."""

import msgspec

from tidegate.basics.units import KIB
from tidegate.model.events import (
    Emission,
    EventsEmitted,
    StatesSaved,
    TriggerParked,
    TriggerPaused,
)
from tidegate_runner.engine.orders import Append, Edit

# A large event counts for several.
BYTES_PER_WEIGHT = 24 * KIB
_EMITTED_BYTES, _SAVED_BYTES = 96 * KIB, 256 * KIB
_emission = msgspec.json.Decoder(Emission)


class Cargo:
    def __init__(self, flow_id: str) -> None:
        self._flow_id = flow_id
        # These keys have a newer state in these events than in the runner's file.
        self.unfolded: dict[str, StatesSaved] = {}
        self._empty()

    def _empty(self) -> None:
        self.weight = self._emitted_bytes = self._saved_bytes = 0
        self._copies: list[TriggerParked | TriggerPaused] = []
        self._emitted: list[EventsEmitted] = []
        self._saved: list[StatesSaved] = []
        self._edits: list[Edit] = []

    def keep(self, copy: TriggerParked | TriggerPaused) -> None:
        past = copy.trigger.past
        size = len(copy.trigger.body) + (sum(map(len, past.journal.values())) if past else 0)
        self._copies.append(copy)
        self.weight += 1 + size // BYTES_PER_WEIGHT

    def emit(self, emission: bytes, revision: int) -> None:
        """Small emissions share an event."""
        if (
            not self._emitted
            or self._emitted_bytes + len(emission) > _EMITTED_BYTES
            or self._emitted[-1].revision != revision
        ):
            self._emitted.append(EventsEmitted(self._flow_id, [], revision))
            self._emitted_bytes, self.weight = 0, self.weight + 1
        self._emitted[-1].emissions.append(_emission.decode(emission))
        self._emitted_bytes += len(emission)
        self.weight += len(emission) // BYTES_PER_WEIGHT

    def save(self, key: str, state: bytes, edit: Edit | None) -> None:
        if not self._saved or self._saved_bytes >= _SAVED_BYTES:
            self._saved.append(StatesSaved(self._flow_id, {}))
            self._saved_bytes, self.weight = 0, self.weight + 1
        self._saved[-1].states[key], self.unfolded[key] = state, self._saved[-1]
        self._saved_bytes += len(key) + len(state)
        self.weight += len(state) // BYTES_PER_WEIGHT
        self._edits += [edit] if edit else ()

    def load_onto(self, append: Append) -> Append:
        loaded = append._replace(
            copies=self._copies, emitted=self._emitted, saved=self._saved, edits=self._edits
        )
        self._empty()
        return loaded

    def folded(self, append: Append) -> None:
        """Call it once the runner's file has the append's states."""
        for event in append.saved:
            for key in event.states:
                if self.unfolded.get(key) is event:
                    del self.unfolded[key]
