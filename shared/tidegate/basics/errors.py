"""Defines the errors for invalid input and for a process that cannot start."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple


class Fault(NamedTuple):
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class Invalid(Exception):
    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = list(faults)
        super().__init__("\n".join(map(str, self.faults)))


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a "did you mean" clause to end a message with, or "" if no known word is near."""
    spellings = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower()[:100], spellings, n=1)
    return f'; did you mean "{spellings[near[0]]}"?' if near else ""


class CannotStart(Exception):
    """A process cannot start, for a reason that only the operator can put right."""
