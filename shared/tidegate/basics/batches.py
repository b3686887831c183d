"""Cuts a long list into parts. By default they make batches that the broker takes in good time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tidegate.basics.units import MIB

T = TypeVar("T")

# The broker's own limit is 1,000 messages, and a batch may need a guard beside these.
MOST_MESSAGES, MOST_BYTES = 500, 4 * MIB


def in_batches(
    items: Iterable[T],
    size: Callable[[T], int],
    most: int = MOST_MESSAGES,
    most_bytes: int = MOST_BYTES,
) -> Iterator[list[T]]:
    """A part ends with the item that takes it to either limit."""
    batch, total = list[T](), 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= most_bytes or len(batch) == most:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
