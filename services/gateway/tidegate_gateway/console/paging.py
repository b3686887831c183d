"""Cuts a list that is held whole into pages. The cursor is the number of items passed."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from tidegate_gateway.api.backend import before
from tidegate_gateway.console.rendering import ROWS

T = TypeVar("T")


class Slice(NamedTuple, Generic[T]):
    items: Sequence[T]
    start: int
    total: int
    previous: str | None
    next: str | None


def cut(items: Sequence[T], cursor: str | None) -> Slice[T]:
    """A cursor past the end gives the last page, since the list may have shrunk."""
    last = max(len(items) - 1, 0) // ROWS * ROWS
    start = min(before(cursor), last) if cursor else 0
    previous = str(max(start - ROWS, 0)) if start else None
    following = str(start + ROWS) if start + ROWS < len(items) else None
    return Slice(items[start : start + ROWS], start, len(items), previous, following)
