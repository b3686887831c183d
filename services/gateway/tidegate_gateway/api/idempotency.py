"""Handles `Idempotency-Key`: a repeat of a request gets the first one's reply, on any gateway.

The first request claims its key on the broker, and leaves its reply there. A claim without a
reply belongs to a request that is in progress or was cut off. A repeat waits for it a while, and
then does the work under the same claim, which is why work has to be harmless to do twice.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from litestar.params import HeaderParameter
from msgspec import Struct

from tidegate.basics.errors import Invalid
from tidegate.basics.ids import new_id
from tidegate.basics.units import KIB
from tidegate.model import subjects
from tidegate.store import streams
from tidegate.store.errors import Conflict, Unavailable
from tidegate.store.log import Log, guard
from tidegate.store.objects import Gone
from tidegate_gateway.api.backend import AnyRequest, Gateway
from tidegate_gateway.http.problems import HttpError

T = TypeVar("T")

Key = Annotated[
    str | None,
    HeaderParameter(
        name="Idempotency-Key",
        max_length=255,
        description="A repeat with the same key does nothing, and gets the first answer",
    ),
]

_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_LARGEST_REPLY = 512 * KIB


class Claim(NamedTuple):
    # This is as random as a trigger's id, but stays the same if the work is done again.
    id: str
    # If this is set, an earlier request may have done some or all of the work.
    taken_over: bool = False


class _StoredClaim(Struct, omit_defaults=True):
    claim: str
    request: str
    answered: bool = False
    answer: str = ""


async def once(
    gateway: Gateway,
    request: AnyRequest,
    key: str | None,
    content: bytes,
    kind: type[T],
    work: Callable[[Claim], Awaitable[T]],
) -> T:
    """A repeat must have the same `content`. The reply is stored, so it must hold no secret."""
    if not key:
        return await work(Claim(new_id()))
    log, name = gateway.service.log, f"{request.url.path}\n{key}".encode(errors="replace")
    subject = subjects.shared_value("requests", hashlib.sha256(name).hexdigest())
    # The hash is signed, because a short body could be guessed from its plain hash.
    mine = _StoredClaim(new_id(), gateway.gate.sign("request", hashlib.sha256(content).hexdigest()))
    seq, kept = await _claim(log, subject, mine)
    if kept.answered:
        if not kept.answer:
            detail = "this request was carried out, but its answer was too large to keep"
            raise HttpError(409, detail)
        return msgspec.json.decode(kept.answer, type=kind)
    try:
        answer = await work(Claim(kept.claim, taken_over=kept is not mine))
    except (HttpError, Invalid, Gone) as error:
        if kept is mine and getattr(error, "status", 400) < 500:
            # Nothing was done, so the key is free for a corrected request.
            await _update_claim(log, subject, seq, b"")
        raise
    encoded = msgspec.json.encode(answer).decode()
    kept.answered, kept.answer = True, encoded if len(encoded) <= _LARGEST_REPLY else ""
    await _update_claim(log, subject, seq, msgspec.json.encode(kept))
    return answer


async def _claim(log: Log, subject: str, mine: _StoredClaim) -> tuple[int, _StoredClaim]:
    """Gives `mine` if the key was free, and otherwise what the first request has left."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        entry = await log.last(streams.SHARED_VALUES, subject)
        if entry and entry.data:
            kept = msgspec.json.decode(entry.data, type=_StoredClaim)
            if kept.request != mine.request:
                raise HttpError(422, "Idempotency-Key: this key was used for a different request")
            if kept.answered or time.monotonic() > deadline:
                return entry.seq, kept
        else:
            with contextlib.suppress(Conflict):
                free = guard(entry.seq if entry else 0)
                return await log.store(subject, msgspec.json.encode(mine), free), mine
        await asyncio.sleep(_POLL_SECONDS)


async def _update_claim(log: Log, subject: str, seq: int, data: bytes) -> None:
    # If this write fails, the claim stays without a reply, and a repeat takes it over.
    with contextlib.suppress(Conflict, Unavailable):
        await log.store(subject, data, guard(seq))
