"""Keeps a catalog in step with the log, and changes it by guarded appends."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from tidegate.basics.ids import new_id
from tidegate.basics.units import KIB
from tidegate.model import events, subjects
from tidegate.model.catalog import Catalog
from tidegate.model.catalog_fold import evolve
from tidegate.model.cloudevents import Unreadable
from tidegate.store import catalog_snapshot, streams
from tidegate.store.errors import again_on_conflict
from tidegate.store.log import Entry, Log
from tidegate.store.objects import Objects
from tidegate.store.shared_read import SharedRead
from tidegate.store.troubles import Holdup, Trouble, persist

CatalogEvent = (
    events.DefinitionsChanged
    | events.FlowActivated
    | events.FlowDeactivated
    | events.RetryRequested
    | events.WebhookDeactivated
    | events.WebhookDeleted
    | events.TriggersDiscarded
    | events.DiscardsForgotten
)
_INLINE_LIMIT = 256 * KIB
_SAVE_AFTER, _SAVE_SECONDS = 20, 5


class LiveCatalog:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._objects = Objects(log, streams.DEFINITION_BUCKET)
        self.current = Catalog()
        # This counts the events since the last snapshot, which a new process would have to replay.
        self._unsaved = 0
        self._all_readable = True
        self.loaded = asyncio.Event()
        self.on_change: Callable[[Catalog, Catalog], None] = lambda before, after: None
        self.catch_up = SharedRead(self._read)

    async def follow(self) -> None:
        async def read_and_wait() -> None:
            await self._log.wait(streams.DEFINITIONS, (await self.catch_up()).revision)

        while True:
            await persist("read the definitions", read_and_wait, holds_triggers=True)

    async def save_forever(self) -> None:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            if self._unsaved >= _SAVE_AFTER and self._all_readable:
                self._unsaved = 0
                save = partial(catalog_snapshot.save, self._log, self.current)
                await persist("store a snapshot of the definitions", save)

    async def at_least(self, revision: int) -> Catalog:
        return self.current if self.current.revision >= revision else await self.catch_up()

    @again_on_conflict
    async def change(self, decide: Callable[[Catalog], Awaitable[CatalogEvent | None]]) -> Catalog:
        catalog = await self.catch_up()
        if (event := await decide(catalog)) is None:
            return catalog
        await self._append(event, catalog.revision)
        return await self.catch_up()

    async def _append(self, event: CatalogEvent, revision: int) -> None:
        if isinstance(event, events.DefinitionsChanged):
            subject = subjects.DEFINITIONS
            if len(document := msgspec.json.encode(event)) > _INLINE_LIMIT:
                event = events.DefinitionsChanged(by=event.by, object=new_id())
                await self._objects.put(event.object or "", io.BytesIO(document))
        elif isinstance(event, events.TriggersDiscarded | events.DiscardsForgotten):
            subject = subjects.DISCARDS
        elif isinstance(event, events.WebhookDeactivated | events.WebhookDeleted):
            subject = subjects.webhook_state(event.webhook)
        else:
            subject = subjects.flow_state(event.flow)
        await self._log.append(subject, event, revision=revision)

    async def _read(self) -> Catalog:
        before = self.current
        catalog = before if self.loaded.is_set() else await catalog_snapshot.load(self._log)
        async for entry in self._log.read_all(streams.DEFINITIONS, ">", catalog.revision):
            catalog = evolve(catalog, await self._full_event(entry), entry.seq)
            self._unsaved += 1
        self.current = catalog
        self.loaded.set()
        if catalog is not before:
            self.on_change(before, catalog)
        return catalog

    async def _full_event(self, entry: Entry) -> events.Event | None:
        if isinstance(event := entry.decode(), Unreadable):
            # It is passed over, since a catalog that never loads would stop every webhook.
            cause = f"event {entry.seq} on {entry.subject} cannot be read: {event.cause}"
            advice = "check `tidegate export`, and see the docs on a damaged log"
            # No snapshot is saved from now on, so that every start reports it again.
            self._all_readable = False
            Holdup().set(Trouble("a change to the definitions is passed over", cause, advice))
            return None
        if isinstance(event, events.DefinitionsChanged) and event.object:
            document = await self._objects.get(event.object)
            return msgspec.json.decode(document, type=events.DefinitionsChanged)
        return event
