"""Stores discards, and waits until no runner can start their triggers any more.

A runner learns of a discard a moment after it is stored. So each lane's state says under which
definitions it works, and a discard has taken effect once every lane has reached its revision.
"""

import asyncio
import contextlib

from msgspec.structs import replace

from tidegate.model.catalog import Catalog
from tidegate.model.events import Discard, TriggersDiscarded
from tidegate.model.ledger import restated
from tidegate.model.subjects import Lane
from tidegate.store import lanes
from tidegate.store.errors import CannotRead, again_on_conflict
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log

_PER_EVENT = 2000
# A runner that has said nothing for this long has lost its lease, and its workers are dead.
_FENCE_SECONDS = 12.0
_PAUSE = 0.02
_LANES_AT_ONCE = 64


async def store(log: Log, live: LiveCatalog, discards: list[Discard]) -> None:
    revisions: dict[Lane, int] = {}
    for start in range(0, len(discards), _PER_EVENT):

        async def event(catalog: Catalog, start: int = start) -> TriggersDiscarded:
            some = discards[start : start + _PER_EVENT]
            for queue, flow_id in {(discard.queue, discard.flow_id) for discard in some}:
                meant = (lane for _, lane in catalog.readers(queue) if flow_id == lane.flow_id)
                revisions.update(dict.fromkeys(meant, catalog.revision + 1))
            return TriggersDiscarded(some)

        await live.change(event)
    room = asyncio.Semaphore(_LANES_AT_ONCE)
    await asyncio.gather(*(_fence(log, *lane, room) for lane in revisions.items()))


async def _fence(log: Log, lane: Lane, revision: int, room: asyncio.Semaphore) -> None:
    # A lane that cannot be read runs nothing, so there is no need to wait for it.
    with contextlib.suppress(TimeoutError, CannotRead):
        async with room, asyncio.timeout(_FENCE_SECONDS):
            await _reach(log, lane, revision)


@again_on_conflict
async def _reach(log: Log, lane: Lane, revision: int) -> None:
    while (head := await lanes.head(log, lane)).state.revision < revision:
        if head.owner:
            await asyncio.sleep(_PAUSE)
        else:
            fence = restated(lane, replace(head.state, revision=revision), head.base)
            await log.append(lane.subject, fence, after=head.seq)
