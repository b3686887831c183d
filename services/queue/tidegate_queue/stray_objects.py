"""Drops large bodies whose trigger was never stored, as after an outage or a crash."""

from datetime import datetime, timedelta

import msgspec

from tidegate.model.cloudevents import Unreadable
from tidegate.model.events import TriggerEvent
from tidegate.store import parking, streams
from tidegate.store.live_catalog import LiveCatalog
from tidegate.store.log import Log
from tidegate.store.objects import Objects
from tidegate.store.open_pauses import OpenPauses

# An object is stored before its event, which must have time to follow however short retention is.
_GRACE = timedelta(hours=1)


class _Description(msgspec.Struct):
    name: str
    nuid: str


_description = msgspec.json.Decoder(_Description)


class StrayObjects:
    def __init__(self, bucket: str, paused: OpenPauses) -> None:
        self._bucket = bucket
        self._paused = paused
        # An object that a trigger names is purged with that trigger, so each is checked only once.
        self._checked = 0

    async def run_once(self, log: Log, live: LiveCatalog, now: datetime) -> None:
        stream = streams.bucket_stream(self._bucket)
        old = await log.last_before(
            stream, min(live.current.general.policies.cutoff(now), now - _GRACE)
        )
        if old <= self._checked:
            return
        names = set()
        async for entry in log.read_all(stream, f"$O.{self._bucket}.M.>", self._checked):
            if entry.seq > old:
                break
            names.add(_description.decode(entry.data).name)
        for name in await _unreferenced(log, live, self._paused, names) if names else ():
            await Objects(log).drop(name)
        await _drop_unfinished(log, self._bucket, old)
        self._checked = old


async def _unreferenced(
    log: Log, live: LiveCatalog, paused: OpenPauses, names: set[str]
) -> set[str]:
    async def outside_queues() -> set[str]:
        await paused.catch_up()
        return paused.objects | await parking.objects(log, await live.catch_up())

    # A parked trigger has mostly left its queue, and looking for it there would read them all.
    left = names - await outside_queues()
    async for entry in log.read_all(streams.TRIGGERS, ">"):
        if isinstance(event := entry.decode_without_body(), TriggerEvent):
            left.difference_update(event.objects)
        elif isinstance(event, Unreadable):
            left = {name for name in left if name.encode() not in entry.data}
        if not left:
            return left
    # They are read again, since a trigger may have been parked and purged from its queue meanwhile.
    return left - await outside_queues()


async def _drop_unfinished(log: Log, bucket: str, old: int) -> None:
    """Purges uploads that broke off, which have left chunks but no description."""
    stream = streams.bucket_stream(bucket)
    descriptions = f"$O.{bucket}.M.>"
    chunks = f"$O.{bucket}.C"
    uploads = set(await log.counts(stream, f"{chunks}.>"))
    if len(uploads) <= len(await log.counts(stream, descriptions)):
        return
    async for entry in log.read_all(stream, descriptions):
        uploads.discard(f"{chunks}.{_description.decode(entry.data).nuid}")
    for subject in uploads:
        if (last := await log.last(stream, subject)) and last.seq <= old:
            await log.purge(stream, last.seq, subject)
