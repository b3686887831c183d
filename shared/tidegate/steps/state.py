"""Holds a key's `ctx.state` during one cycle. Like a journal, it is packed without secrets."""

import hashlib
from collections.abc import Mapping
from decimal import Decimal
from itertools import chain, repeat
from typing import Any

import msgspec

from tidegate.basics.units import KIB
from tidegate.bodies import encoding
from tidegate.steps import journal_entries, once_calls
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


def from_json(text: str, present: dict[str, Any]) -> object:
    """Reads an operator's state without changing any number's value. Raises ValueError.

    JSON cannot tell a float from a Decimal, so a number takes the type of the one that it replaces.
    """
    try:
        return _typed(msgspec.json.Decoder(float_hook=encoding.Digits).decode(text), present)
    except (ArithmeticError, RecursionError):
        raise ValueError("it has a number out of range, or is nested too deep") from None


def _typed(new: object, old: object) -> object:
    if isinstance(new, dict):
        known = old if isinstance(old, dict) else {}
        return {name: _typed(item, known.get(name)) for name, item in new.items()}
    if isinstance(new, list):
        olds = chain(old, repeat(old[-1])) if old and isinstance(old, list) else repeat(None)
        return list(map(_typed, new, olds))
    if isinstance(old, Decimal) and type(new) is int:
        return Decimal(new)
    if not isinstance(new, Decimal):
        return new
    near = float(new)
    if isinstance(old, float):
        is_float = Decimal(repr(near)) == new
    else:
        spellings = (repr(near), encoding.as_json(near))
        is_float = not isinstance(old, Decimal) and str(new) in spellings
    return near if is_float else Decimal(str(new))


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
        call = once_calls.current.get()
        return call.lend(self._value) if call else self._value

    def replace(self, value: dict[str, Any]) -> None:
        self._need_key()
        if once_calls.current.get():
            raise BadInput(once_calls.CHANGES_STATE)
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
