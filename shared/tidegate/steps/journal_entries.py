"""Packs a result into a journal's entry and back. No entry holds a secret.

An entry has three parts, with line breaks between: where secrets were cut out of the other two,
the `Entry` as JSON, and the body of a reply or delivery.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from multidict import CIMultiDict, CIMultiDictProxy

from tidegate.context import Trigger
from tidegate.model.events import Emitted, TriggerReceived
from tidegate.project import secrets
from tidegate.steps import json_values, learned_secrets
from tidegate.steps.http.http_reply import Reply, ReplyWithoutBody

# A cut has its offset, the secret's name, and the place of its spelling among all of them.
_Cut = tuple[int, str, int]
_NULL, _NOTHING = Raw(b"null"), Raw(b"{}")


class Entry(Struct, omit_defaults=True):
    value: Raw = _NULL
    kind: Literal["json", "reply", "delivery"] = "json"
    # The body of the reply or delivery was too large to keep.
    bodiless: bool = False
    variables: Raw = _NOTHING
    # It counts even if its step is no longer journalled, because a pause has committed it.
    committed: bool = False
    passed_over: bool = False
    # Under `auto_commit`, its step has emitted these, which wait for the whole cycle to commit.
    emitted: list[Emitted] = []
    # It has left this state, in a cycle that began with the state of this fingerprint and used it.
    state: bytes | None = None
    state_was: str = ""
    warned: bool = False
    # The function given to `ctx.once` was async.
    awaited: bool = False
    # A pause keeps the run-time properties, which must not change within one trigger.
    runtimes: tuple[datetime, datetime | None] | None = None

    def is_outdated(self, state: str) -> bool:
        """What its step made of the state, or emitted in view of it, holds only for that state."""
        return self.state_was not in ("", state) and (self.state is not None or bool(self.emitted))


_entry, _cuts = msgspec.json.Decoder(Entry), msgspec.json.Decoder(list[_Cut])


def of(result: object) -> tuple[Entry, bytes]:
    """Returns the entry and the body. Raises NotKept."""
    if isinstance(result, Reply):
        headers = [(str(n), v.encode(errors="replace").decode()) for n, v in result.headers.items()]
        value, lost = json_values.dump([result.status, headers]), type(result) is not Reply
        return Entry(Raw(value), "reply", lost), b"" if lost else result.body
    if isinstance(result, Trigger):
        event, body = result.stored
        value = msgspec.json.encode(replace(event.as_received(), body=b"", past=None))
        return Entry(Raw(value), "delivery", body is None), body or b""
    return Entry(Raw(json_values.dump(result))), b""


def result(entry: Entry, body: bytes) -> Any:
    if entry.kind == "delivery":
        event = msgspec.json.decode(entry.value, type=TriggerReceived)
        return Trigger(event, None if entry.bodiless else body)
    value = json_values.load(bytes(entry.value))
    if entry.kind == "reply":
        kind = ReplyWithoutBody if entry.bodiless else Reply
        return kind(value[0], CIMultiDictProxy(CIMultiDict(map(tuple, value[1]))), body)
    return value


def pack(entry: Entry, body: bytes, hidden: Mapping[str, str]) -> bytes:
    content = msgspec.json.encode(entry) + b"\n" + body
    # A token that a step has learned has no name, and so cannot be put back.
    known = {spelling.encode(errors="replace"): ("", 0) for spelling in learned_secrets.spellings()}
    for name, secret in hidden.items():
        known |= {one: (name, n) for n, one in reversed(list(enumerate(_spellings(secret))))}
    found = sorted((one for one in known if one and one in content), key=len, reverse=True)
    if not found:
        return b"[]\n" + content
    # Digits within a longer number are chance, and to cut them would break that number.
    alone = (
        rb"(?<![0-9.])%s(?![0-9.])" % one if one.isdigit() else re.escape(one) for one in found
    )
    pattern = re.compile(b"|".join(alone))
    cuts, removed = list[_Cut](), 0
    for match in pattern.finditer(content):
        cuts.append((match.start() - removed, *known[match[0]]))
        removed += len(match[0])
    return msgspec.json.encode(cuts) + b"\n" + pattern.sub(b"", content)


def unpack(data: bytes, hidden: Mapping[str, str]) -> tuple[Entry, bytes]:
    """Puts each secret's present value back. Raises ValueError if that leaves no JSON."""
    cuts, _, content = data.partition(b"\n")
    pieces, end = [], 0
    for offset, name, place in _cuts.decode(cuts):
        spelled = _spellings(hidden[name])[place : place + 1] if hidden.get(name) else []
        pieces += [content[end:offset], *(spelled or [secrets.MASK.encode()])]
        end = offset
    entry, _, body = b"".join([*pieces, content[end:]]).partition(b"\n")
    return _entry.decode(entry), body


@lru_cache(maxsize=256)
def _spellings(secret: str) -> list[bytes]:
    return [spelling.encode() for spelling in secrets.spellings(secret)]
