"""Holds a key's `ctx.state` during one cycle. Like a journal, it is packed without secrets."""

import hashlib
from collections.abc import Mapping
from typing import Any

from tidegate.basics.units import KIB
from tidegate.steps import journal_entries
from tidegate.steps.errors import BadInput, NotKept

MAX_STATE = 256 * KIB


def pack(value: object, hidden: Mapping[str, str]) -> bytes:
    """Raises NotKept. An empty state takes no room."""
    if not isinstance(value, dict):
        raise NotKept("must be a dict")
    entry, _ = journal_entries.of(value)
    if len(entry.value) > MAX_STATE:
        raise NotKept(f"is too large: {len(entry.value):,} bytes of JSON, and the limit is 256 KiB")
    packed = journal_entries.pack(entry, b"", hidden) if value else b""
    if len(packed) > MAX_STATE + 64 * KIB:
        raise NotKept("holds a secret too many times")
    return packed


def unpack(data: bytes, hidden: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(journal_entries.result(*journal_entries.unpack(data, hidden))) if data else {}
    except ValueError:
        raise BadInput("the state has a number that was a secret; replace the state") from None


class State:
    def __init__(self, stored: bytes | None, hidden: Mapping[str, str]) -> None:
        """`stored` is None where cycles have no key, and so no state."""
        self.stored = stored
        self._hidden = hidden
        self._value: dict[str, Any] | None = None

    def _need_key(self) -> bytes:
        if self.stored is None:
            raise BadInput(
                "ctx.state needs a `key` on the webhook or topic of a flow with `concurrency`"
            )
        return self.stored

    def get(self) -> dict[str, Any]:
        if self._value is None:
            self._value = unpack(self._need_key(), self._hidden)
        return self._value

    def replace(self, value: dict[str, Any]) -> None:
        self._need_key()
        if not isinstance(value, dict):
            raise BadInput("ctx.state must be a dict")
        self._value = value

    def packed(self) -> bytes | None:
        """Returns None if it is as it was stored."""
        try:
            packed = None if self._value is None else pack(self._value, self._hidden)
        except NotKept as error:
            raise BadInput(error.about("ctx.state")) from None
        return None if packed == self.stored else packed

    @property
    def is_used(self) -> bool:
        return self._value is not None

    def restore(self, packed: bytes) -> None:
        self._value = unpack(packed, self._hidden)

    @property
    def fingerprint(self) -> str:
        """Stands for the state with which the cycle began."""
        return hashlib.sha256(self.stored or b"").hexdigest()[:16]
