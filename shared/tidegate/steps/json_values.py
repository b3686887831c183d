"""Writes what Python steps return as JSON, and reads it back with the same types and digits."""

import json
import math
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec

from tidegate.steps.errors import NotKept

MAX_DEPTH = 200


def dump(value: object, *, typed: bool = True) -> bytes:
    """With `typed`, each Decimal gets a capital E, by which `load` tells it from a float."""
    try:
        return msgspec.json.encode(_checked(value, typed, MAX_DEPTH))
    except UnicodeError:
        raise NotKept("is not JSON: it holds text with half a character") from None


def load(data: bytes) -> Any:
    return json.loads(data, parse_float=lambda text: Decimal(text) if "E" in text else float(text))


def _checked(value: object, typed: bool, room: int) -> object:
    kind = type(value)
    if value is None or kind in (str, int, bool):
        return value
    if room == 0:
        raise NotKept(f"is not JSON: it holds itself, or is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        if any(type(key) is not str for key in value):
            raise NotKept("is not JSON: it holds a dict with a key that is not text")
        return {key: _checked(item, typed, room - 1) for key, item in value.items()}
    # A named tuple or an enum would come back without its attributes.
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [_checked(item, typed, room - 1) for item in value]
    if isinstance(value, Decimal) and value.is_finite():
        text = str(value).upper() if typed else str(value)
        return msgspec.Raw(f"{text}E0" if typed and "E" not in text else text)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, str) and not isinstance(value, Enum):
        return str.__str__(value)
    what = value if isinstance(value, float | Decimal) else f"a value of type {kind.__name__}"
    raise NotKept(f"is not JSON: it is or holds {what}")
