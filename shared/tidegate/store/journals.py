"""Reads the journals of triggers from the log."""

from collections.abc import Callable

from tidegate.model import subjects
from tidegate.model.events import Journal, StepsJournalled
from tidegate.model.subjects import Lane
from tidegate.store import streams
from tidegate.store.log import Log


async def load(log: Log, flow_id: str, *seqs: int) -> Journal:
    """Returns what failed attempts have added to the journal that their trigger came with."""
    journal: Journal = {}
    for seq in seqs:
        async for entry in log.read_all(streams.RUNS, subjects.kept_journal(flow_id, seq)):
            journal |= entry.expect(StepsJournalled).journals[seq]
    return journal


async def in_progress(
    log: Log, lane: Lane, after: int, is_unfinished: Callable[[str, int], bool]
) -> dict[tuple[str, int], Journal]:
    """Returns what cycles have noted since the sequence `after`, by queue and sequence."""
    found: dict[tuple[str, int], Journal] = {}
    async for entry in log.read_all(streams.RUNS, lane.journal, after):
        event = entry.expect(StepsJournalled)
        for seq, entries in event.journals.items():
            if is_unfinished(event.queue, seq):
                found.setdefault((event.queue, seq), {}).update(entries)
    return found
