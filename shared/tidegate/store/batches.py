"""Cuts a long list of appends into batches that the broker takes in good time."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tidegate.basics.units import MIB

T = TypeVar("T")

# The broker's own limit is 1,000 messages, and a batch may need a guard beside these.
MOST_MESSAGES, MOST_BYTES = 500, 4 * MIB


def in_batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch, total = list[T](), 0
    for item in items:
        batch.append(item)
        if (total := total + size(item)) >= MOST_BYTES or len(batch) == MOST_MESSAGES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
