"""Finds values in JSON without building the rest, which can take thirty times the text's size.

It accepts what `json.loads` accepts, so that selectors and steps read a body alike.
"""

import contextlib
import re
import threading
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from tidegate.basics.units import MIB

MAX_INDEX = 9999

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|u(d[89a-f][0-9a-f]{2}))", re.IGNORECASE
)
# Python writes and reads these numbers, but msgspec refuses them.
_NON_FINITE = (b"-Infinity", b"Infinity", b"NaN")
_whole = msgspec.json.Decoder(Raw)
_table = msgspec.json.Decoder(dict[str, Raw])


class Document:
    def __init__(self, data: bytes) -> None:
        """Raises ValueError unless these UTF-8 bytes are JSON."""
        self.data, self._masked = data, False
        with contextlib.suppress(ValueError):
            self._root = _scan(_whole, data)
            return
        self.data, self._masked = mend(data), True
        self._root = _scan(_whole, _mask(self.data))

    def at(self, path: Sequence[str]) -> bytes | None:
        """Returns the value at this path as it was written, or None if it is absent."""
        buffer = bytearray(self._root) if self._masked else None
        value = self._root if buffer is None else Raw(buffer)
        for key in path:
            value = _child(value, _mask(key.encode()).decode() if self._masked else key)
        if buffer is not None:
            # The value is a view of the buffer, so this takes the masks off it.
            buffer[:] = self.data.strip()
        return bytes(value) or None


def members(data: bytes) -> dict[str, bytes]:
    """Returns the unparsed members of a JSON object. Other JSON raises ValueError."""
    return {key: bytes(raw) for key, raw in _scan(_table, mend(data)).items()}


def mend(data: bytes) -> bytes:
    """Turns half an emoji, which JavaScript leaves where it cuts a string, into U+FFFD."""
    if not _SURROGATE.search(data):
        return data
    mended = bytearray(data)
    for escape in _ESCAPE.finditer(data):
        if escape[1]:
            mended[escape.start(1) : escape.end(1)] = b"fffd"
    return bytes(mended)


def _mask(data: bytes) -> bytes:
    """Hides NaN and Infinity behind empty arrays of equal length, valid inside strings too."""
    for number in _NON_FINITE:
        data = data.replace(number, b"[%s]" % (b" " * (len(number) - 2)))
    return data


def _child(value: Raw, key: str) -> Raw:
    """Returns the member or item that the key names, or an empty Raw if there is none."""
    opening = bytes(memoryview(value)[:1])
    if opening == b"{":
        decoder = _member_decoder(key)
    elif opening == b"[" and key.isascii() and key.isdecimal():
        decoder = _item_decoder(int(key))
    else:
        return Raw()
    child: Raw = _scan(decoder, value).value
    return child


def _scan(decoder: "msgspec.json.Decoder[Any]", data: bytes | Raw) -> Any:
    # Reading this clock is a system call, which costs more than scanning a small body.
    began = time.thread_time() if len(data) > MIB else None
    try:
        return decoder.decode(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    finally:
        if began is not None and threading.current_thread() is not threading.main_thread():
            # The scan held the GIL, so the event loop now gets as much time as the scan took.
            time.sleep(time.thread_time() - began)


@lru_cache(maxsize=4096)
def _member_decoder(key: str) -> "msgspec.json.Decoder[Any]":
    member = msgspec.defstruct("Member", [("value", Raw, Raw())], rename={"value": key})
    return msgspec.json.Decoder(member)


@lru_cache(maxsize=256)
def _item_decoder(index: int) -> "msgspec.json.Decoder[Any]":
    """Returns a decoder that reads an array up to this index and passes over the rest."""
    if index > MAX_INDEX:
        raise ValueError(f"an index is at most {MAX_INDEX}")
    names = [*(f"before{n}" for n in range(index)), "value"]
    fields = [(name, Raw, Raw()) for name in names]
    return msgspec.json.Decoder(msgspec.defstruct("Items", fields, array_like=True))
