"""Makes a log safe to use after the broker has lost its last events.

A broker that finds the end of a file damaged cuts it off, and gives the same sequences out again.
A flow whose place lies past them would then never run the new triggers, so they are used up first.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

import structlog

from tidegate.basics import wall_clock
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import LogDamaged, LostTrigger, RunEvent, SequenceFilled, TriggerEvent
from tidegate.model.ledger import Head
from tidegate.model.subjects import Lane
from tidegate.store import lanes, pauses, streams
from tidegate.store.errors import CannotRead, Conflict, NotDone, OtherLog
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.requester import Message

logger = structlog.get_logger()

_READS_AT_ONCE = 64
_FILLED_AT_ONCE = 500
_NAMED_PER_EVENT = 2000
_IDS_LOGGED = 100


async def record(log: Log, stream: str, count: int, named: Sequence[LostTrigger] = ()) -> None:
    now = wall_clock.now()
    for start in range(0, len(named) or 1, _NAMED_PER_EVENT):
        event = LogDamaged(stream, count, now, list(named[start : start + _NAMED_PER_EVENT]))
        await log.append(subjects.RETENTION, event)
    ids = [trigger.id for trigger in named[:_IDS_LOGGED]]
    logger.error("log_damaged", stream=stream, events_lost=count, triggers=ids)


async def against_memory(log: Log, seen: Mapping[str, int]) -> None:
    """Checks the streams against `seen`, the highest sequences that this process has met."""
    await _fill(log, seen.get(streams.TRIGGERS, 0))
    for stream in (streams.DEFINITIONS, streams.RUNS):
        if stream in seen and (lost := seen[stream] - await log.end(stream)) > 0:
            await record(log, stream, lost)
            raise OtherLog(f"the broker came back without the end of {stream}")


async def against_itself(log: Log) -> None:
    """Checks that each stream reaches the sequences that the others name. It reads every lane."""
    reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def furthest(subject: str) -> int:
        async with reads:
            try:
                return max(_in_lane(await lanes.head(log, Lane.of(subject))), default=0)
            except CannotRead:
                return 0

    last = await log.last(streams.TRIGGERS, subjects.ALL_QUEUES)
    catalog = await LiveCatalog(log).catch_up()
    heads = await asyncio.gather(*map(furthest, await log.counts(streams.RUNS, subjects.ALL_LANES)))
    await _fill(log, max([await pauses.last_repeated(log), *heads, *_in_catalog(catalog)]))
    trigger = last and last.decode_without_body()
    needed = trigger.revision if isinstance(trigger, TriggerEvent) else 0
    if (lost := needed - await log.end(streams.DEFINITIONS)) > 0:
        await record(log, streams.DEFINITIONS, lost)


def _in_lane(head: Head) -> Iterator[int]:
    yield from head.state.places.values()
    yield from (failure.seq for failure in head.state.failures.values())
    yield from head.state.read.values()
    if isinstance(run := head.event, RunEvent):
        yield from (*run.running, run.tick or 0)


def _in_catalog(catalog: Catalog) -> Iterator[int]:
    for flow in catalog.flows.values():
        yield from flow.places.values()
    for webhook in catalog.webhooks.values():
        yield from webhook.places.values()
    yield from (discard.until or discard.after for discard in catalog.discards)


async def _fill(log: Log, needed: int) -> None:
    first = end = await log.end(streams.TRIGGERS) if needed else 0
    while end < needed:
        filled = map(SequenceFilled, range(end + 1, min(needed, end + _FILLED_AT_ONCE) + 1))
        fillers = [Message(subjects.LOST, log.encode(event)) for event in filled]
        fillers[0] = fillers[0]._replace(headers={"Nats-Expected-Last-Sequence": str(end)})
        try:
            end = await log.store_batch(fillers)
        except Conflict:
            raise NotDone("another process is mending the log") from None
    if end > first:
        await record(log, streams.TRIGGERS, end - first)
