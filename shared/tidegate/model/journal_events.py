"""Packs journals into events, each of which stays well under the broker's 1 MiB."""

from collections.abc import Iterator, Mapping

from tidegate.basics.units import KIB
from tidegate.model.events import Journal, StepsJournalled

# In base64, this and one more entry of the largest size fit an event.
_BYTES_PER_EVENT = 128 * KIB


def of(queue: str, journals: Mapping[int, Journal]) -> Iterator[StepsJournalled]:
    part, size = dict[int, Journal](), 0
    for seq, journal in journals.items():
        for name, data in journal.items():
            part.setdefault(seq, {})[name] = data
            if (size := size + 2 * len(name.encode()) + len(data) + 20) >= _BYTES_PER_EVENT:
                yield StepsJournalled(queue, part)
                part, size = {}, 0
    if part:
        yield StepsJournalled(queue, part)
