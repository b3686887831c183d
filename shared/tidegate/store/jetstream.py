"""What the broker's answers mean. An append is stored, refused or unknown."""

import re
from collections.abc import Iterable
from datetime import datetime

import msgspec
from msgspec import Struct

from tidegate.store.errors import (
    Conflict,
    Duplicate,
    InProcess,
    NotStored,
    Unavailable,
    WriteFailed,
)
from tidegate.store.requester import Answer

_FOREIGN = "a subscriber answered in the broker's place"
_NOT_FOUND = 10037
_ID_IN_PROCESS = 10158
_STREAM_FAILED = 10051
_CONFLICTS = (10071, 10164)
# The broker adds these after the headers that the message was stored with.
_DIRECT = re.compile(
    rb".*\nNats-Subject: (\S+)\r\nNats-Sequence: (\d+)\r\n.*"
    rb"\nNats-Num-Pending: (\d+)\r\nNats-Last-Sequence: (\d+)",
    re.DOTALL,
)


class StreamState(Struct):
    last_seq: int
    first_seq: int
    messages: int
    bytes: int
    subjects: dict[str, int] = {}


class StreamConfig(Struct):
    max_bytes: int
    num_replicas: int = 1
    metadata: dict[str, str] = {}


class Replica(Struct):
    name: str
    current: bool = False
    offline: bool = False
    # Nanoseconds since the leader last heard from it, and how many writes it lacks.
    active: int = 0
    lag: int = 0


class Cluster(Struct):
    replicas: list[Replica] = []


class StreamInfo(Struct):
    config: StreamConfig
    state: StreamState
    # The broker's own time.
    ts: datetime
    cluster: Cluster | None = None
    total: int = 0


class _Error(Struct):
    err_code: int = 0
    description: str = ""


class Found(Struct):
    seq: int
    subject: str
    time: datetime
    data: bytes = b""


class _Reply(Struct):
    error: _Error | None = None
    stream: str = ""
    seq: int = 0
    duplicate: bool = False
    message: Found | None = None


_reply = msgspec.json.Decoder(_Reply)


def stored(answer: bytes) -> tuple[str, int]:
    """The stream, and the sequence in it."""
    reply = checked(answer)
    if reply.duplicate:
        raise Duplicate(reply.seq)
    if not reply.seq:
        raise Unavailable(_FOREIGN)
    return reply.stream, reply.seq


def checked(answer: bytes) -> _Reply:
    try:
        reply = _reply.decode(answer)
    except msgspec.DecodeError:
        raise Unavailable(_FOREIGN) from None
    if reply.error is None or reply.error.err_code == _NOT_FOUND:
        return reply
    if reply.error.err_code in _CONFLICTS:
        raise Conflict(reply.error.description)
    if reply.error.err_code == _STREAM_FAILED:
        raise WriteFailed(reply.error.description.rpartition(": ")[2])
    refusal = InProcess if reply.error.err_code == _ID_IN_PROCESS else NotStored
    raise refusal(f"the broker refused: {reply.error.description}")


def stream_info(answer: bytes) -> StreamInfo:
    checked(answer)
    return msgspec.json.decode(answer, type=StreamInfo)


def batch_read(answers: Iterable[Answer]) -> tuple[list[tuple[int, str, bytes]], bool]:
    """Each message's sequence, subject and data, and whether the stream has more."""
    entries, previous, pending = [], b"0", b"0"
    for headers, data in answers:
        found = _DIRECT.match(headers)
        # Replies can be dropped on the way. Each names the one before, so a gap shows.
        if not found or found[4] != previous:
            break
        previous, pending = found[2], found[3]
        entries.append((int(previous), found[1].decode(), data))
    return entries, pending != b"0"
