"""Holds what a window knows of one key, and the forms in which it gets and gives triggers."""

from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tidegate.model.events import Failure, TriggerEvent

if TYPE_CHECKING:
    from tidegate_runner.engine.window import Window


class Waiting(NamedTuple):
    seq: int
    trigger: TriggerEvent


class Found(NamedTuple):
    triggers: Sequence[Waiting]
    # A flow that gathers is told here which do not match its `when`, or None if that is unknown.
    matches: Mapping[int, bool | None] = {}


class Key:
    __slots__ = ("busy", "failure", "known_to", "last", "name", "seqs", "unknown", "window")

    def __init__(self, window: "Window", name: str, seq: int) -> None:
        self.window = window
        self.name = name
        # These are its first unfinished triggers. `unknown` more lie past `known_to`, up to `last`.
        self.seqs = array("q", (seq,))
        self.unknown = 0
        self.known_to = self.last = seq
        self.failure: Failure | None = None
        # This is true while a worker has some of its triggers.
        self.busy = False

    @property
    def first(self) -> int:
        return self.seqs[0] if self.seqs else self.known_to + 1

    @property
    def crashes(self) -> int:
        return self.failure.crashes if self.failure else 0

    def journal_of(self, seq: int) -> int:
        """Returns the sequence under which a trigger's journal is kept."""
        failure = self.failure
        return failure.origin if failure and failure.origin and failure.seq == seq else seq


class Taken(NamedTuple):
    key: Key
    seq: int
    trigger: TriggerEvent
