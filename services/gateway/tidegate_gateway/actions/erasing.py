"""Stores an erasure, and waits until its triggers' content is in no file any more."""

import asyncio

from tidegate.model import subjects
from tidegate.model.events import TriggersErased
from tidegate.replies import Passed
from tidegate.store.log import Log
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import erasures, triggers
from tidegate_gateway.projection.reader import Projection
from tidegate_gateway.projection.snapshot import Snapshot
from tidegate_gateway.projection.triggers import Found

_PER_EVENT = 500
_PATIENCE_SECONDS, _POLL_SECONDS = 100, 0.05
_RUNNING = "a flow is running it; cancel that or let it end, and erase it again"
_UNFINISHED = (
    "no route gives these triggers any more, but the queue service has yet to remove them from "
    "the files; it goes on by itself, and erasing their ids again answers 200 once it is done"
)


async def erase(
    log: Log, projection: Projection, ids: list[str]
) -> tuple[list[Found], list[Passed]]:
    """Takes those of the triggers that every flow is done with."""

    def read(view: Snapshot) -> tuple[list[Found], list[Passed], list[TriggersErased]]:
        known = list(filter(None, (triggers.by_id(view, one, count_ahead=False) for one in ids)))
        ended = [found for found in known if not erasures.is_open(found)]
        passed = [Passed(found.status.id, _RUNNING) for found in known if erasures.is_open(found)]
        parts = (ended[start : start + _PER_EVENT] for start in range(0, len(ended), _PER_EVENT))
        return ended, passed, [erasures.event_for(view, part) for part in parts]

    ended, passed, events = await projection.search(read)
    seqs = [await log.append(subjects.ERASED, event) for event in events]
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while seqs and projection.read(_swept) < seqs[-1]:
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise HttpError(503, _UNFINISHED) from None
    return ended, passed


def _swept(view: Snapshot) -> int:
    return int(view.db.execute("SELECT swept FROM meta").fetchone()[0])
