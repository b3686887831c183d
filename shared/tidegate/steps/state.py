"""Holds a key's `ctx.state` during one cycle. Like a journal, it is packed without secrets."""

import contextlib
import hashlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NoReturn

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


def from_json(text: str, stored: bytes, hidden: Mapping[str, str]) -> object:
    """Reads an operator's state so that what was shown and is put back stays as it was.

    JSON cannot tell a float from a Decimal, so a number takes the type of the one that it replaces.
    Raises ValueError.
    """
    old = shown = None
    # A state that can no longer be read must still be replaceable.
    with contextlib.suppress(BadInput):
        old = unpack(stored, hidden)
        shown = unpack(stored, {})
    try:
        return _restored(msgspec.json.Decoder(float_hook=encoding.Digits).decode(text), old, shown)
    except (ArithmeticError, RecursionError):
        raise ValueError("it has a number out of range, or is nested too deep") from None


def _part(of: object, place: str | int) -> object:
    """An item past the end of a list is taken to be like the last."""
    if isinstance(of, list) and of and isinstance(place, int):
        return of[min(place, len(of) - 1)]
    return of.get(place) if isinstance(of, dict) else None


def _unmasked_names(old: object, shown: object) -> dict[str, str]:
    """Names that look the same once masked are shown as one, and can no longer be paired."""
    if isinstance(old, dict) and isinstance(shown, dict) and len(old) == len(shown):
        return dict(zip(shown, old, strict=True))
    return {}


def _restored(new: object, old: object, shown: object) -> object:
    if isinstance(new, dict):
        names = {n: n for n in new} | _unmasked_names(old, shown)
        return {
            names[n]: _restored(item, _part(old, names[n]), _part(shown, n))
            for n, item in new.items()
        }
    if isinstance(new, list):
        return [_restored(item, _part(old, n), _part(shown, n)) for n, item in enumerate(new)]
    if isinstance(new, str):
        # The two differ where a secret was masked.
        return old if new == shown and isinstance(old, str) else new
    if isinstance(old, Decimal) and type(new) is int:
        return Decimal(new)
    if isinstance(old, float) and type(new) is int and abs(new) <= 2**53:
        return float(new)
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
        self._is_refused = False

    def _refuse(self) -> NoReturn:
        """The change is lost, so the cycle must fail even if the step catches this."""
        self._is_refused = True
        raise BadInput("ctx.state is changed within ctx.once, which a retry would leave out")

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
        return call.lend(self._value, self._refuse) if call else self._value

    def replace(self, value: dict[str, Any]) -> None:
        self._need_key()
        if once_calls.current.get():
            self._refuse()
        if not isinstance(value, dict):
            raise BadInput("ctx.state must be a dict")
        self._value = value

    def packed(self) -> bytes | None:
        """Returns None if it is as it was stored."""
        if self._is_refused:
            self._refuse()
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
