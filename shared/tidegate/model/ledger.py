"""Folds a lane's events into its ledger: all that is stored about its progress.

Each event repeats the small `LaneState`, and has only the changes to the three tables: unfinished
keys, pending alarms and open runs. A snapshot is due once the changes outweigh the tables.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple, TypeVar

from tidegate.model.events import (
    Alarm,
    Changes,
    LaneEvent,
    LaneRestated,
    LaneState,
    RunFinished,
    RunProgressed,
    RunStarted,
    Unfinished,
)
from tidegate.model.subjects import Lane

T = TypeVar("T")

# With these counts an event stays well under 1 MiB. An alarm has an error's text.
_KEYS_PER_EVENT, _ALARMS_PER_EVENT, _RUNS_PER_EVENT = 1000, 50, 200
# Weights count in table entries. Reading one costs about as much as reading ten outcomes past.
_EVENT_WEIGHT, _OUTCOMES_PER_WEIGHT, _LEAST_WEIGHT = 2, 10, 300


class Head(NamedTuple):
    """A lane's last event, and the sequence that the next append must expect."""

    seq: int = 0
    event: LaneEvent | None = None

    @property
    def state(self) -> LaneState:
        return self.event.state if self.event else LaneState()

    @property
    def owner(self) -> str | None:
        # In format 1, a run was open exactly if the last event was one of these.
        if self.state.owner is None and isinstance(self.event, RunStarted | RunProgressed):
            return self.event.runner
        return self.state.owner

    @property
    def base(self) -> int | None:
        """The tables are folded from the events after this. In format 1, those of the open run."""
        if self.event is None or self.event.base is not None or not self.owner:
            return self.event.base if self.event else None
        return (self.event.opened if isinstance(self.event, RunProgressed) else self.seq) - 1

    @property
    def next_base(self) -> int:
        """Returns the `base` of a next event that leaves something in the tables."""
        return self.seq if self.base is None else self.base


class Ledger:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.head = Head()
        self.keys: dict[str, dict[str, Unfinished]] = {}
        self.alarms: dict[str, Alarm] = {}
        # Each open run has the sequences of its events here, by its id.
        self.runs: dict[str, list[int]] = {}
        self._weight = 0

    def evolve(self, seq: int, event: LaneEvent) -> None:
        if self.head.event is None or event.base != self.head.event.base:
            self._weight = 0
        self.head = Head(seq, event)
        self._weight += _EVENT_WEIGHT
        if isinstance(event, RunFinished):
            self.runs.pop(event.run_id, None)
        elif isinstance(event, RunStarted | RunProgressed):
            self.runs.setdefault(event.run_id, []).append(seq)
        if isinstance(event, RunFinished | RunProgressed):
            self._weight += len(event.triggers) // _OUTCOMES_PER_WEIGHT
        if changes := event.changes:
            for queue, changed in changes.keys.items():
                self._weight += _merge(self.keys.setdefault(queue, {}), changed)
            self._weight += _merge(self.alarms, changes.alarms)
            self.runs |= {run_id: list(seqs) for run_id, seqs in changes.runs.items()}

    def next_test(self) -> Callable[[str, int], bool]:
        """Returns a test for whether the next cycle of a key may need a trigger's journal."""
        state = self.head.state
        firsts = {entry.seq for table in self.keys.values() for entry in table.values()}
        read, needed = state.places | state.read, firsts | self.origins
        return lambda queue, seq: seq in needed or seq > read.get(queue, 0)

    @property
    def origins(self) -> set[int]:
        """Gives the triggers that have a failed batch's journal. They may have been discarded."""
        failures = (entry.failure for table in self.keys.values() for entry in table.values())
        return {seq for one in failures if one and one.origin for seq in one.journals}

    @property
    def size(self) -> int:
        return sum(map(len, self.keys.values())) + len(self.alarms) + len(self.runs)

    @property
    def needs_snapshot(self) -> bool:
        # The weight includes the last snapshot itself.
        return self.head.base is not None and self._weight > 2 * self.size + _LEAST_WEIGHT

    def snapshot(self) -> list[LaneEvent]:
        """Returns events that make the earlier ones needless. They must be stored together."""
        whole = Changes(
            {queue: dict(table) for queue, table in self.keys.items()},
            dict(self.alarms),
            {run_id: list(seqs) for run_id, seqs in self.runs.items()},
        )
        base = self.head.seq if self.size else None
        return [restated(self.lane, self.head.state, base, part) for part in in_parts(whole)]


def restated(
    lane: Lane, state: LaneState, base: int | None, changes: Changes | None = None
) -> LaneRestated:
    flow, flow_id, number = lane
    return LaneRestated(
        flow=flow, flow_id=flow_id, lane_number=number, state=state, base=base, changes=changes
    )


def in_parts(changes: Changes) -> list[Changes | None]:
    """Splits changes so that each part fits an event. There is always at least one part."""
    parts: list[Changes | None] = []
    for queue, table in changes.keys.items():
        parts += (Changes(keys={queue: some}) for some in _pieces(table, _KEYS_PER_EVENT))
    parts += (Changes(alarms=some) for some in _pieces(changes.alarms, _ALARMS_PER_EVENT))
    parts += (Changes(runs=some) for some in _pieces(changes.runs, _RUNS_PER_EVENT))
    return parts or [None]


def _pieces(table: Mapping[str, T], size: int) -> Iterator[dict[str, T]]:
    items = iter(table.items())
    while piece := dict(islice(items, size)):
        yield piece


def _merge(table: dict[str, T], changed: Mapping[str, T | None]) -> int:
    for name, entry in changed.items():
        if entry is None:
            table.pop(name, None)
        else:
            table[name] = entry
    return len(changed)
