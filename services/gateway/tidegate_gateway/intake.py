"""What every way in shares: checking a token, and storing a body with its trigger."""

import contextlib
import hmac
import os
import time
from collections import Counter
from collections.abc import Iterator

from tidegate import templates, tokens
from tidegate.catalog import Catalog
from tidegate.events import TriggerReceived
from tidegate.log import Refused
from tidegate.objects import Objects
from tidegate.secrets import Secrets
from tidegate.service import Service
from tidegate_gateway.bodies import Body
from tidegate_gateway.group_commit import GroupCommit
from tidegate_gateway.incoming import Incoming
from tidegate_gateway.problems import Refuse
from tidegate_gateway.stalls import Stalls

# For each address, so that one sender's uploads crowd out no one else's.
MAX_LARGE_UPLOADS = 256


class Intake:
    def __init__(self, service: Service, secrets: Secrets, admin_token: str) -> None:
        self._log = service.log
        self._objects = Objects(service.log)
        self._commit = GroupCommit(service.log, service.catalog)
        self._spool = service.settings.folder("spool")
        self._secrets = secrets
        self._admin_token = admin_token
        self._known: list[str] = []
        self._known_at = (-1, 0)
        self._stalls = Stalls()
        service.spawn(self._stalls.watch())
        self._uploads: Counter[str] = Counter()

    def admits(self, catalog: Catalog, token: str | None, request: Incoming) -> bool:
        if token is None:
            return True
        if name := templates.sole_name(token):
            value = self._secrets.value(catalog.variables[name])
            if value is None:
                raise Refuse(503, "the secret that holds this address's token has no value")
            token = tokens.hashed(os.fsencode(value))
        return any(hmac.compare_digest(token, tokens.hashed(given)) for given in request.tokens)

    def known_secrets(self, catalog: Catalog) -> list[str]:
        """Spelt as they would stand in a header, and read again each second."""
        if (now := (catalog.revision, int(time.monotonic()))) != self._known_at:
            values = {self._admin_token, *self._secrets.values(catalog.secrets)}
            self._known = [os.fsencode(value).decode("latin-1") for value in values]
            self._known_at = now
        return self._known

    def new_body(self, limit: int) -> Body:
        return Body(self._spool, limit, self._stalls)

    async def store(self, queue: str, event: TriggerReceived, body: Body) -> None:
        if body.file and event.object:
            with self._upload(queue):
                await self._objects.put(event.object, body.file)
        try:
            await self._commit.store(queue, self._log.encode(event))
        except Refused:
            if event.object:
                await self._objects.drop(event.object)
            raise

    @contextlib.contextmanager
    def _upload(self, queue: str) -> Iterator[None]:
        if self._uploads[queue] >= MAX_LARGE_UPLOADS:
            raise Refused("too many large bodies are being stored for this address")
        self._uploads[queue] += 1
        try:
            yield
        finally:
            self._uploads[queue] -= 1
