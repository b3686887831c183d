"""What every way in shares: checking a token, reading a request, and storing its trigger."""

import asyncio
import contextlib
import hmac
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from typing import TypeVar

from msgspec.structs import replace

from tidegate import subjects, templates, tokens, traces, units, variables
from tidegate.answers import Conflict, Duplicate, Refused, Unavailable
from tidegate.catalog import Catalog
from tidegate.events import Kind, TriggerReceived
from tidegate.group_commit import GroupCommit
from tidegate.ids import new_id
from tidegate.log import TIMEOUT, unique
from tidegate.objects import Objects
from tidegate.secrets import Secrets
from tidegate.selectors import Request
from tidegate.service import Service
from tidegate_gateway import counters
from tidegate_gateway.admission import Admission
from tidegate_gateway.bodies import Body
from tidegate_gateway.incoming import Incoming
from tidegate_gateway.problems import Refuse
from tidegate_gateway.turns import Turns

T = TypeVar("T")

# For each address, so that one sender's uploads crowd out no one else's.
MAX_LARGE_UPLOADS = 256


class Intake:
    def __init__(self, service: Service, secrets: Secrets, admin_token: str) -> None:
        self._log = service.log
        self._catalog = service.catalog
        self._turns = Turns()
        self._objects = Objects(service.log)
        self._commit = GroupCommit(service.log, self._wake_runners)
        self._admission = Admission(self._commit.has_room)
        self._spool = service.settings.folder("spool")
        self._secrets = secrets
        self._admin_token = admin_token
        self._known: list[str] = []
        self._known_at = (-1, 0)
        self._compared: set[str] = set()
        self._compared_at = -1
        self._uploads: Counter[str] = Counter()

    def check_token(self, catalog: Catalog, token: str | None, request: Incoming) -> None:
        if token is None:
            return
        if not request.tokens:
            raise Refuse(401, "the token is missing; send it as ?t= or as Authorization: Bearer")
        request.admitted = self.right(catalog, token, request.tokens)
        if not request.admitted:
            raise Refuse(401, "the token is wrong")

    def right(self, catalog: Catalog, token: str, given: list[bytes]) -> list[bytes]:
        if templates.sole_name(token):
            token = tokens.hashed(self.keys(catalog, [token])[0])
        return [one for one in given if hmac.compare_digest(token, tokens.hashed(one))]

    def keys(self, catalog: Catalog, secrets: list[str]) -> list[bytes]:
        """The values of `${name}`s. With none, the sender is told to try again."""
        variables = (catalog.variables[templates.sole_name(secret) or ""] for secret in secrets)
        values = [value.encode() for value in map(self._secrets.value, variables) if value]
        if not values:
            raise Refuse(503, "the secret that guards this address has no value")
        return values

    def known_secrets(self, catalog: Catalog) -> list[str]:
        """Spelt as they would stand in a header, and read again each second."""
        if (now := (catalog.revision, int(time.monotonic()))) != self._known_at:
            values = {self._admin_token, *self._secrets.values(catalog.secrets)}
            self._known = [os.fsencode(value).decode("latin-1") for value in values]
            self._known_at = now
        return self._known

    def _compared_values(self, catalog: Catalog) -> set[str]:
        if catalog.revision != self._compared_at:
            self._compared_at = catalog.revision
            self._compared = {
                variables.as_text(value)
                for flow in catalog.flows.values()
                for wanted in flow.definition.when.values()
                for value in (wanted if isinstance(wanted, list) else [wanted])
            }
        return self._compared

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
        if not self._admission.enter():
            await self._admission.wait()
        headers, query = request.storable(
            self.known_secrets(catalog), self._compared_values(catalog)
        )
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
            received_at=datetime.now(UTC),
            revision=self._catalog.current.revision,
            method=request.method,
            headers=headers,
            query=query,
        )
        return body.within(event), body

    async def inspect(self, event: TriggerReceived, body: Body, look: Callable[[Request], T]) -> T:
        """Large bodies are parsed off the event loop, when it is their address's turn."""
        request = Request(event.headers, event.query, body.open(), contents=False)
        if body.file is None:
            return look(request)
        async with self._turns.take(event.webhook or event.flow or "", body.size):
            return await asyncio.to_thread(look, request)

    def store(
        self,
        queue: str,
        event: TriggerReceived,
        body: Body,
        after: int | None = None,
        key: str | None = None,
    ) -> Awaitable[None]:
        """With `after`, only if that is still the queue's last sequence. `key` dedupes."""
        store = self._store_traced if traces.enabled() else self._store
        return store(queue, event, body, after, key)

    async def _store_traced(
        self, queue: str, event: TriggerReceived, body: Body, after: int | None, key: str | None
    ) -> None:
        parent = traces.parent(event.headers)
        span = parent.child(event.trigger_id) if parent else traces.root()
        await self._store(queue, replace(event, traceparent=span.traceparent), body, after, key)
        times, facts = (
            (event.received_at, datetime.now(UTC)),
            {"tidegate.trigger_id": event.trigger_id},
        )
        return traces.emit(
            f"receive {event.webhook or event.flow}",
            span,
            parent,
            times,
            facts,
            state=traces.state(event.headers),
        )

    async def _store(
        self, queue: str, event: TriggerReceived, body: Body, after: int | None, key: str | None
    ) -> None:
        if body.file and event.object:
            with self._upload(subjects.queue_owner(queue)):
                await self._objects.put(event.object, body.file)
        try:
            if after is None:
                await self._commit.store(
                    queue, self._log.encode(event), unique(key) if key else None
                )
            else:
                await self._log.append(queue, event, after=after)
                await self._log.signal(subjects.WAKE, queue.encode())
        except (Refused, Conflict, Duplicate):
            if event.object:
                with contextlib.suppress(Unavailable):
                    await self._objects.drop(event.object)
            raise
        counters.accepted(event.kind, event.webhook or event.flow).inc()

    async def _wake_runners(self, queues: set[str]) -> None:
        if awaited := " ".join(filter(self._catalog.current.active_lanes, queues)):
            await self._log.signal(subjects.WAKE, awaited.encode())

    @contextlib.contextmanager
    def _upload(self, address: str) -> Iterator[None]:
        if self._uploads[address] >= MAX_LARGE_UPLOADS:
            raise Refused("too many large bodies are being stored for this address")
        self._uploads[address] += 1
        try:
            yield
        finally:
            self._uploads[address] -= 1

    async def find(self, look_up: Callable[[Catalog], T]) -> tuple[Catalog, T]:
        """Before a refusal, catches up: another gateway may just have changed the definitions."""
        catalog = self._catalog.current
        try:
            return catalog, look_up(catalog)
        except Refuse as refusal:
            unknown = refusal.status == 404
        try:
            catalog = await asyncio.wait_for(self._catalog.catch_up(), TIMEOUT)
        except (TimeoutError, Unavailable):
            if unknown:
                raise Unavailable("the broker does not answer") from None
        return catalog, look_up(catalog)
