"""Stores an erasure, and waits until its triggers' content is in no file any more."""

import asyncio
import contextlib
from itertools import product
from typing import NamedTuple

from tidegate.model import subjects
from tidegate.model.events import TriggersErased
from tidegate.replies import Passed
from tidegate.store import streams
from tidegate.store.log import Log
from tidegate.store.objects import Gone
from tidegate_gateway.actions.replays import stored_trigger
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import to_erase, triggers
from tidegate_gateway.projection.reader import Projection
from tidegate_gateway.projection.snapshot import Snapshot
from tidegate_gateway.projection.triggers import Found, Whereabouts

# The shipped proxy waits 90 s for an answer.
_PATIENCE_SECONDS, _POLL_SECONDS = 75, 0.05
_RUNNING = "a flow is running it; cancel that or let it end, and erase it again"
_UNFINISHED = (
    "the erasure is stored, but the queue service has yet to carry it out; it goes on by itself, "
    "and erasing the same ids again answers 200 once it is done"
)


class Stored(NamedTuple):
    taken: list[Found]
    passed: list[Passed]
    # This is the sequence of the last event.
    seq: int


async def forget_journals(log: Log, projection: Projection, chosen: list[Found]) -> None:
    """A discard can let the rest of a batch run at once, which must not go on from its journal."""
    batches, flows = await projection.search(
        lambda view: (to_erase.batches(view, chosen), view.catalog.flows)
    )
    journals = {(batch.flow_id, batch.seq) for batch in batches}
    # A replay can outlast the history of the batch whose journal it goes on from.
    for found in (found for found in chosen if found.status.replay_of):
        with contextlib.suppress(Gone):
            where = Whereabouts(found.status.id, found.seqs, found.parked_by())
            if parked := (await stored_trigger(log, where)).parked_batch:
                ids = (flows[run.flow].id for run in found.status.runs if run.flow in flows)
                journals.update(product(ids, parked.journals))
    for flow_id, seq in journals:
        async for entry in log.read_all(streams.RUNS, subjects.kept_journal(flow_id, seq)):
            await log.delete(streams.RUNS, entry.seq, erase=True)


async def store(log: Log, projection: Projection, ids: list[str]) -> Stored:
    """Takes those of the triggers that every flow is done with."""

    def read(view: Snapshot) -> tuple[list[Found], list[Passed], list[TriggersErased]]:
        known = list(filter(None, (triggers.by_id(view, one, count_ahead=False) for one in ids)))
        ended = [found for found in known if not to_erase.is_open(found)]
        passed = [Passed(found.status.id, _RUNNING) for found in known if to_erase.is_open(found)]
        return ended, passed, list(to_erase.events_for(view, ended))

    ended, passed, events = await projection.search(read)
    seqs = [await log.append(subjects.ERASED, event) for event in events]
    return Stored(ended, passed, max(seqs, default=0))


async def until_done(projection: Projection, stored: Stored) -> None:
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while projection.read(_swept) < stored.seq:
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise HttpError(503, _UNFINISHED) from None


def _swept(view: Snapshot) -> int:
    return int(view.db.execute("SELECT swept FROM meta").fetchone()[0])
