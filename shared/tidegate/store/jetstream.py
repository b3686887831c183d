"""Decodes the answers of the JetStream API, and turns its errors into the store's own."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec
from msgspec import Struct

from tidegate.store import errors
from tidegate.store.requester import Answer

_NOT_THE_BROKER = "a subscriber answered in the broker's place"
_NO_MESSAGE = b"NATS/1.0 404"
_NOT_FOUND = 10037
_STREAM_FAILED = 10051
_REFUSALS = {10158: errors.InProcess, 10201: errors.RepeatInBatch}
_CONFLICTS = (10071, 10164)
# In a direct read, the broker adds these headers after those that the message was stored with.
_SINGLE = re.compile(rb"\r\nNats-Subject: (\S+)\r\nNats-Sequence: (\d+)\r\n")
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
    # `active` is the nanoseconds since the leader heard from it; `lag` counts the writes it lacks.
    active: int = 0
    lag: int = 0


class Cluster(Struct):
    replicas: list[Replica] = []


class StreamInfo(Struct):
    config: StreamConfig
    state: StreamState
    # This is the time on the broker's clock when it answered.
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
    hdrs: bytes = b""


class _Reply(Struct):
    error: _Error | None = None
    stream: str = ""
    seq: int = 0
    duplicate: bool = False
    message: Found | None = None


_reply = msgspec.json.Decoder(_Reply)


def stored(answer: bytes) -> tuple[str, int]:
    """Returns the stream and the sequence at which an append was stored."""
    reply = checked(answer)
    if reply.duplicate:
        raise errors.Duplicate(reply.seq)
    if not reply.seq:
        raise errors.Unavailable(_NOT_THE_BROKER)
    return reply.stream, reply.seq


def checked(answer: bytes) -> _Reply:
    try:
        reply = _reply.decode(answer)
    except msgspec.DecodeError:
        raise errors.Unavailable(_NOT_THE_BROKER) from None
    if reply.error is None or reply.error.err_code == _NOT_FOUND:
        return reply
    if reply.error.err_code in _CONFLICTS:
        raise errors.Conflict(reply.error.description)
    if reply.error.err_code == _STREAM_FAILED:
        raise errors.WriteFailed(reply.error.description.rpartition(": ")[2])
    refusal = _REFUSALS.get(reply.error.err_code, errors.NotDone)
    raise refusal(f"the broker refused: {reply.error.description}")


def single_reads(answers: Sequence[Answer]) -> Iterator[tuple[int, str, bytes]]:
    """Yields the sequence, subject and data of each answer that holds a message."""
    for headers, data in answers:
        if found := _SINGLE.search(headers):
            yield int(found[2]), found[1].decode(), data


def batch_read(answers: Sequence[Answer]) -> tuple[list[tuple[int, str, bytes]], bool]:
    """Returns each message's sequence, subject and data, and whether the stream may have more."""
    *messages, status = answers
    entries, previous = list[tuple[int, str, bytes]](), b"0"
    for headers, data in messages:
        found = _DIRECT.match(headers)
        # Answers can be dropped on the way. Each names the one before, which reveals a gap.
        if not found or found[4] != previous:
            return entries, True
        previous = found[2]
        entries.append((int(previous), found[1].decode(), data))
    if not entries:
        return [], not status.headers.startswith(_NO_MESSAGE)
    return entries, not found or found[3] != b"0"
