"""Gathers what a cycle emits until it commits. All but the latest part waits in a file."""

import tempfile
import threading
from collections.abc import Collection, Iterator
from typing import IO

import msgspec
from msgspec import Raw
from propcache import cached_property

from tidegate.basics.errors import suggest
from tidegate.basics.ids import new_id
from tidegate.basics.units import KIB, MIB
from tidegate.model.events import Emitted
from tidegate.project import secrets
from tidegate.steps import json_values, learned_secrets, once_calls
from tidegate.steps.errors import BadInput, NotKept

MAX_EVENTS, MAX_CHAIN = 100_000, 100
PART_BYTES = 256 * KIB
# This stands for an event's topic, ids and punctuation.
_OVERHEAD = 150
_MAX_ID = 255
_part = msgspec.json.Decoder(list[Emitted])
_adding = threading.Lock()


def weight(events: list[Emitted]) -> int:
    return sum(len(event.body) + 6 * len(event.id or "") + _OVERHEAD for event in events)


class Emits:
    def __init__(
        self,
        topics: Collection[str] | None = None,
        depth: int = 0,
        largest: int = MIB,
        secrets: Collection[str] = (),
    ) -> None:
        """Without `topics`, as in a test, any name will do."""
        self._topics = topics
        self._depth = depth
        self._largest = largest
        self._secrets = secrets
        self._file: IO[bytes] | None = None
        self._size = 0
        self.latest: list[Emitted] = []
        self.count = 0
        # A step that catches the error must not commit with events missing.
        self.refusal: BadInput | None = None

    @cached_property
    def _spellings(self) -> set[str]:
        return {one for secret in self._secrets for one in secrets.spellings(secret)}

    def emit(self, topic: str, body: object, id: object = None) -> None:
        try:
            self.add(self._checked(topic, body, None if id is None else str(id)))
        except BadInput as refusal:
            self.refusal = self.refusal or refusal
            raise

    def _checked(self, topic: str, body: object, key: str | None) -> Emitted:
        if self._topics is not None and not (isinstance(topic, str) and topic in self._topics):
            raise BadInput(
                f'there is no topic "{str(topic)[:70]}"{suggest(str(topic), self._topics)}'
            )
        about = f'the event for "{topic}"'
        if once_calls.current.get():
            raise BadInput(f"{about} is emitted within ctx.once, which a retry would leave out")
        if self._depth >= MAX_CHAIN:
            raise BadInput(f"{about} would make a chain of more than {MAX_CHAIN}, which is a loop")
        if key is not None and not (0 < len(key) <= _MAX_ID and key.isprintable()):
            raise BadInput(f"the id of {about} must be 1 to {_MAX_ID} printable characters")
        try:
            data = json_values.dump(body, typed=False)
        except NotKept as error:
            raise BadInput(error.about(about)) from None
        if len(data) > self._largest:
            raise BadInput(
                f"{about} is too large: {len(data):,} bytes, and the limit is {self._largest:,}"
            )
        text = data.decode() + (key or "")
        if any(one in text for one in (*self._spellings, *learned_secrets.spellings())):
            raise BadInput(f"{about} holds a secret, which would be stored")
        return Emitted(topic, new_id(), Raw(data), key)

    def add(self, event: Emitted) -> None:
        with _adding:
            if self.count == MAX_EVENTS:
                raise BadInput(f"a cycle emits at most {MAX_EVENTS:,} events")
            size = weight([event])
            if self.latest and self._size + size > PART_BYTES:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._file.write(msgspec.json.encode(self.latest) + b"\n")
                self.latest, self._size = [], 0
            self.latest.append(event)
            self.count, self._size = self.count + 1, self._size + size

    def since(self, count: int) -> list[Emitted]:
        """Returns the events after that many, for a journal. Raises NotKept."""
        if self.count - count > len(self.latest):
            raise NotKept("are too large for the journal", "its events")
        return self.latest[len(self.latest) - (self.count - count) :]

    def earlier_parts(self) -> Iterator[list[Emitted]]:
        if self._file:
            self._file.seek(0)
            yield from map(_part.decode, self._file)

    def close(self) -> None:
        if self._file:
            self._file.close()
