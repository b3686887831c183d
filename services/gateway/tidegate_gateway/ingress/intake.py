"""Reads a request and stores its trigger, for webhooks, URL calls and manual starts alike."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from msgspec.structs import replace

from tidegate.basics import units, wall_clock
from tidegate.basics.ids import new_id
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import TriggerReceived
from tidegate.project.definitions import Kind
from tidegate.project.selectors import Request
from tidegate.service import traces
from tidegate.service.life_cycle import Service
from tidegate.store import signals
from tidegate.store.errors import Conflict, Duplicate, NotDone, Unavailable
from tidegate.store.group_commit import GroupCommit
from tidegate.store.log import TIMEOUT, unique
from tidegate.store.objects import Objects
from tidegate_gateway.http.bodies import Body
from tidegate_gateway.http.incoming import Incoming
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.ingress import intake_metrics
from tidegate_gateway.ingress.credentials import Credentials
from tidegate_gateway.ingress.parsing_slots import ParsingSlots
from tidegate_gateway.ingress.waiting_room import WaitingRoom
from tidegate_gateway.ingress.wakes import Wakes

T = TypeVar("T")

# This limit applies to each address, so that one sender's uploads crowd out no one else's.
MAX_LARGE_UPLOADS = 256


class Intake:
    def __init__(self, service: Service, credentials: Credentials) -> None:
        self._log = service.log
        self._catalog = service.catalog
        self._parsing = ParsingSlots()
        self._objects = Objects(service.log)
        self._commit = GroupCommit(service.log, Wakes(service).written)
        self._waiting_room = WaitingRoom(self._commit.has_room)
        self._spool = service.settings.folder("spool")
        self.credentials = credentials
        self._uploads: Counter[str] = Counter()

    async def receive(
        self,
        catalog: Catalog,
        request: Incoming,
        max_body: int | str,
        kind: Kind,
        *,
        keep_packed: bool = False,
    ) -> tuple[TriggerReceived, Body]:
        """Reads the request into a trigger. The caller closes the body."""
        if not self._waiting_room.enter():
            await self._waiting_room.wait()
        headers, query = self.credentials.storable(catalog, request)
        body = Body(self._spool, units.size(max_body), keep_packed)
        try:
            await request.read(body)
        except BaseException:
            body.close()
            raise
        if body.unpacked:
            headers = [h for h in headers if h[0] not in ("content-encoding", "content-length")]
        event = TriggerReceived(
            trigger_id=new_id(),
            kind=kind,
            received_at=wall_clock.now(),
            revision=self._catalog.current.revision,
            method=request.method,
            headers=headers,
            query=query,
        )
        return body.within(event), body

    async def inspect(self, event: TriggerReceived, body: Body, look: Callable[[Request], T]) -> T:
        """Calls `look` on the request. For a large body it takes a parsing slot and a thread."""
        request = Request(event.headers, event.query, body.open(), contents=False)
        if body.file is None:
            return look(request)
        async with self._parsing.take(event.webhook or event.flow or "", body.size):
            return await asyncio.to_thread(look, request)

    def store(
        self,
        queue: str,
        event: TriggerReceived,
        body: Body,
        after: int | None = None,
        key: str | None = None,
    ) -> Awaitable[None]:
        """Raises Conflict if the queue does not end at `after`, or Duplicate for a known `key`."""
        store = self._store_traced if traces.enabled() else self._store
        return store(queue, event, body, after, key)

    async def _store_traced(
        self, queue: str, event: TriggerReceived, body: Body, after: int | None, key: str | None
    ) -> None:
        parent = traces.parent(event.headers)
        span = parent.child(event.trigger_id) if parent else traces.root()
        await self._store(queue, replace(event, traceparent=span.traceparent), body, after, key)
        name, state = f"receive {event.webhook or event.flow}", traces.state(event.headers)
        times = (event.received_at, wall_clock.now())
        facts = {"tidegate.trigger_id": event.trigger_id}
        traces.emit(name, span, parent, times, facts, state=state)

    async def _store(
        self, queue: str, event: TriggerReceived, body: Body, after: int | None, key: str | None
    ) -> None:
        if body.file and event.object:
            with self._upload(subjects.queue_owner(queue)):
                await self._objects.put(event.object, body.file)
        try:
            if after is None:
                headers = unique(key) if key else None
                await self._commit.store(queue, self._log.encode(event), headers)
            else:
                await self._log.append(queue, event, after=after)
                await signals.wake(self._log, queue)
        except (NotDone, Conflict, Duplicate):
            if event.object:
                with contextlib.suppress(Unavailable):
                    await self._objects.erase(event.object)
            raise
        intake_metrics.accepted(event.kind, event.webhook or event.flow).inc()

    @contextlib.contextmanager
    def _upload(self, address: str) -> Iterator[None]:
        if self._uploads[address] >= MAX_LARGE_UPLOADS:
            raise NotDone("too many large bodies are being stored for this address")
        self._uploads[address] += 1
        try:
            yield
        finally:
            self._uploads[address] -= 1

    async def find(self, look_up: Callable[[Catalog], T]) -> tuple[Catalog, T]:
        """Catches up before it refuses, as another gateway may just have changed the catalog."""
        catalog = self._catalog.current
        try:
            return catalog, look_up(catalog)
        except HttpError as refusal:
            unknown = refusal.status == 404
        try:
            catalog = await asyncio.wait_for(self._catalog.catch_up(), TIMEOUT)
        except (TimeoutError, Unavailable):
            if unknown:
                raise Unavailable("the broker does not answer") from None
        return catalog, look_up(catalog)
