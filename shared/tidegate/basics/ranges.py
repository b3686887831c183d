"""Computes with ranges of a queue. The pair `(after, until)` means `after < seq <= until`."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter

END = 2**63 - 1
Range = tuple[int, int]


def merge(ranges: Iterable[Range]) -> list[Range]:
    merged: list[Range] = []
    for after, until in sorted(ranges):
        if merged and after <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], until))
        elif after < until:
            merged.append((after, until))
    return merged


def gaps(merged: Sequence[Range]) -> list[Range]:
    """Returns the ranges between 0 and END that the given ones do not cover."""
    left, after = [], 0
    for start, until in merged:
        if start > after:
            left.append((after, start))
        after = max(after, until)
    return [*left, (after, END)] if after < END else left


def without(merged: Sequence[Range], seqs: Iterable[int]) -> list[Range]:
    return gaps(merge([*gaps(merged), *((seq - 1, seq) for seq in seqs)]))


def past(merged: list[Range], after: int) -> list[Range]:
    rest = merged[bisect_right(merged, after, key=itemgetter(1)) :]
    rest[:1] = [(max(start, after), until) for start, until in rest[:1]]
    return rest


def find(merged: Sequence[Range], seq: int) -> int | None:
    """Returns the index of the range that holds a sequence, or None if none does."""
    index = bisect_left(merged, (seq,)) - 1
    return index if index >= 0 and seq <= merged[index][1] else None


def cover(merged: Sequence[Range], seq: int) -> bool:
    # Most sequences lie past every discard.
    if merged and merged[-1][0] < seq:
        return seq <= merged[-1][1]
    return find(merged, seq) is not None
