"""Stretches of a queue, as pairs of sequences: `after < seq <= until`."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter

END = 2**63 - 1
Stretch = tuple[int, int]


def merge(stretches: Iterable[Stretch]) -> list[Stretch]:
    merged: list[Stretch] = []
    for after, until in sorted(stretches):
        if merged and after <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], until))
        elif after < until:
            merged.append((after, until))
    return merged


def gaps(merged: Sequence[Stretch]) -> list[Stretch]:
    """What is left when these are taken out."""
    left, after = [], 0
    for start, until in merged:
        if start > after:
            left.append((after, start))
        after = max(after, until)
    return [*left, (after, END)] if after < END else left


def past(merged: list[Stretch], after: int) -> list[Stretch]:
    rest = merged[bisect_right(merged, after, key=itemgetter(1)) :]
    rest[:1] = [(max(start, after), until) for start, until in rest[:1]]
    return rest


def find(merged: Sequence[Stretch], seq: int) -> int | None:
    """The index of the stretch that holds a sequence."""
    index = bisect_left(merged, (seq,)) - 1
    return index if index >= 0 and seq <= merged[index][1] else None


def cover(merged: Sequence[Stretch], seq: int) -> bool:
    return find(merged, seq) is not None
