"""Streams the event feed to a client as server-sent events."""

import contextlib
import re
import sqlite3
import time
from collections.abc import AsyncGenerator, Callable, Collection
from typing import Annotated

from litestar import Router, get
from litestar.background_tasks import BackgroundTask
from litestar.params import FromQuery, HeaderParameter, QueryParameter
from litestar.response import Stream

from tidegate.basics.errors import suggest
from tidegate.basics.units import KIB
from tidegate.store import streams
from tidegate_gateway.access import rules
from tidegate_gateway.access.roles import Role
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, access, named
from tidegate_gateway.feed.event_feed import MAX_READERS
from tidegate_gateway.feed.feed_items import DEFINITIONS, STREAM_OF_TYPE, STREAMS, Item
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection.reader import Behind

FROM_THE_START = "0"
# granian buffers several chunks of any size for a stalled reader, so chunks are kept small.
_CHUNK = 16 * KIB
_POSITION_SECONDS = 10
_MEDIA_TYPE = "text/event-stream"


def _types(given: list[str] | None) -> set[str]:
    wanted = {kind.strip() for text in given or () for kind in text.split(",")} - {""}
    for kind in wanted - STREAM_OF_TYPE.keys():
        hint = suggest(kind, STREAM_OF_TYPE)
        raise HttpError(400, f'type: there is no event "{kind[:50]}"{hint}')
    return wanted or set(STREAM_OF_TYPE)


async def _topics(gateway: Gateway, request: AnyRequest, given: list[str] | None) -> set[str]:
    asker = access(request)
    wanted = {name.strip() for text in given or () for name in text.split(",")} - {""}
    for name in wanted:
        if asker.role is not Role.READER:
            rules.check_private(asker, "a topic")
        elif name not in asker.topics:
            raise HttpError(403, f'this reader\'s `topics` do not list "{name[:70]}"')
        named((await gateway.service.catalog.catch_up()).topics, "topic", name)
    return wanted


async def _position(gateway: Gateway, last_id: str | None, wanted: set[int]) -> list[int]:
    """Returns the sequence in each stream after which the reader's feed begins."""
    if last_id == FROM_THE_START:
        return [0] * len(STREAMS)
    ends = await gateway.events.ends()
    if not last_id:
        return ends
    if not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,18}-[0-9]{1,18}", last_id):
        raise HttpError(400, "Last-Event-ID: must be the id of an earlier event, or 0")
    position = list(map(int, last_id.split("-")))
    for stream in wanted:
        after = position[stream]
        if after > ends[stream] or await gateway.events.is_purged(stream, after):
            detail = "events after that position have been purged; start again without it"
            raise HttpError(410, detail)
    return position


def _id(position: list[int]) -> bytes:
    return b"id: %d-%d-%d\n" % tuple(position)


def _hides_errors(gateway: Gateway, trigger_ids: Collection[str]) -> bool:
    """If that cannot be told just now, the errors are withheld too."""
    with contextlib.suppress(Behind, sqlite3.DatabaseError):
        return gateway.projection.read(lambda view: view.hides_errors_of(trigger_ids))
    return True


async def _still_admitted(gateway: Gateway, request: AnyRequest) -> bool:
    """A token may be removed or rotated, and a session may end, while the feed is open."""
    catalog, scope = gateway.service.catalog.current, request.scope
    now = await gateway.gate.admit(catalog, "GET", dict(scope["headers"]))
    return now == access(request)


async def _next_batch(
    gateway: Gateway, request: AnyRequest, batches: AsyncGenerator[list[Item], None]
) -> list[Item] | None:
    """Returns None once the feed has ended or this reader has lost access to it."""
    try:
        async with gateway.gate.sign_outs.cut_short(access(request).session):
            items = await anext(batches, None)
    except TimeoutError:
        return None
    return items if await _still_admitted(gateway, request) else None


async def _frames(
    gateway: Gateway,
    request: AnyRequest,
    position: list[int],
    wanted: set[int],
    shown: Callable[[Item], bytes],
    gaps: bool,
) -> AsyncGenerator[bytes, None]:
    """Ends at a gap or a loss of access. The reader learns why when it connects again."""
    yield _id(position) + b"\n"
    told = time.monotonic()
    async with contextlib.aclosing(gateway.events.read(position, wanted)) as batches:
        while (items := await _next_batch(gateway, request, batches)) is not None:
            frames, missed = bytearray(), False
            for item in items:
                after = position[item.stream]
                is_gap = not gaps and item.seq != after + 1
                if missed := is_gap and await gateway.events.is_purged(item.stream, after):
                    break
                position[item.stream] = item.seq
                if document := shown(item):
                    frames += _id(position)
                    frames += b"event: %s\ndata: %s\n\n" % (item.type.encode(), document)
            if not frames and (missed or not items or time.monotonic() - told > _POSITION_SECONDS):
                # An id alone keeps the connection open, and a filtered reader's position fresh.
                frames += _id(position) + b"\n"
            for start in range(0, len(frames), _CHUNK):
                yield bytes(frames[start : start + _CHUNK])
                told = time.monotonic()
            if missed:
                return


@get("/events", summary="Events as they are stored, as server-sent events", media_type=_MEDIA_TYPE)
async def events(
    gateway: Backend,
    request: AnyRequest,
    flow: FromQuery[str | None] = None,
    types: Annotated[list[str] | None, QueryParameter(name="type")] = None,
    topic: FromQuery[list[str] | None] = None,
    last_id: Annotated[str | None, HeaderParameter(name="Last-Event-ID")] = None,
) -> Stream:
    asker, topics = access(request), await _topics(gateway, request, topic)
    kinds = _types(types) if types or not topics else set()
    flows, wanted = asker.among(flow), {STREAM_OF_TYPE[kind] for kind in kinds}
    wanted |= {STREAMS.index(streams.TRIGGERS)} if topics else set()
    if gateway.events.is_full:
        raise HttpError(503, f"this gateway has {MAX_READERS} open feeds already")

    def shown(item: Item) -> bytes:
        if item.of_topic:
            return item.document if item.type in topics else b""
        if item.type in kinds and (flows is None or any(name in flows for name in item.flows)):
            whole = asker.admin if item.type == DEFINITIONS else asker.private
            if whole and item.failed:
                whole = not _hides_errors(gateway, item.failed)
            return item.document if whole else item.for_readers
        return b""

    position = await _position(gateway, last_id, wanted)
    frames = _frames(gateway, request, position, wanted, shown, gaps=last_id == FROM_THE_START)

    async def close() -> None:
        # If a stalled reader disconnects, Litestar leaves the generator to the garbage collector.
        await frames.aclose()

    headers = {"X-Accel-Buffering": "no"}
    return Stream(frames, media_type=_MEDIA_TYPE, headers=headers, background=BackgroundTask(close))


router = Router("/", route_handlers=[events], tags=["events"])
