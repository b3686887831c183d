"""The route for server-sent events."""

import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from litestar import Router, get
from litestar.params import FromQuery, HeaderParameter, QueryParameter
from litestar.response import Stream

from tidegate.faults import suggest
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, access
from tidegate_gateway.event_feed import STREAM_OF_TYPE, STREAMS, Item
from tidegate_gateway.problems import Refuse

MAX_READERS = 1000
FROM_THE_START = "0"
_ADMIN_ONLY = {"DefinitionsChanged", "OutputLogged"}
_POSITION_SECONDS = 10
_MEDIA_TYPE = "text/event-stream"


def _types(given: list[str] | None) -> set[str]:
    wanted = {kind.strip() for text in given or () for kind in text.split(",")} - {""}
    for kind in wanted - STREAM_OF_TYPE.keys():
        raise Refuse(400, f'type: there is no event "{kind[:50]}"{suggest(kind, STREAM_OF_TYPE)}')
    return wanted or set(STREAM_OF_TYPE)


async def _position(gateway: Gateway, last_id: str | None, wanted: set[int]) -> list[int]:
    """One sequence for each stream."""
    if last_id == FROM_THE_START:
        return [0] * len(STREAMS)
    ends = await gateway.events.ends()
    if not last_id:
        return ends
    if not re.fullmatch(r"[0-9]{1,18}-[0-9]{1,18}-[0-9]{1,18}", last_id):
        raise Refuse(400, "Last-Event-ID: must be the id of an earlier event, or 0")
    position = list(map(int, last_id.split("-")))
    for stream in wanted:
        if position[stream] > ends[stream] or await gateway.events.is_purged(
            stream, position[stream]
        ):
            raise Refuse(410, "events after that position have been purged; start again without it")
    return position


def _id(position: list[int]) -> bytes:
    return b"id: %d-%d-%d\n" % tuple(position)


async def _frames(
    gateway: Gateway,
    position: list[int],
    wanted: set[int],
    shown: Callable[[Item], bool],
    gaps: bool,
) -> AsyncIterator[bytes]:
    yield _id(position) + b"\n"
    catalog = gateway.service.catalog
    readers, told = catalog.current.general.readers, time.monotonic()
    async with contextlib.aclosing(gateway.events.read(position, wanted)) as batches:
        async for items in batches:
            # It connects again, and is then asked for its token or told what it has missed.
            if catalog.current.general.readers != readers:
                return
            frames, missed = [], False
            for item in items:
                if missed := not gaps and item.seq != position[item.stream] + 1:
                    break
                position[item.stream] = item.seq
                if shown(item):
                    frames.append(
                        b"%sevent: %s\ndata: %s\n\n"
                        % (_id(position), item.type.encode(), item.document)
                    )
            if frames or missed or not items or time.monotonic() - told > _POSITION_SECONDS:
                # An id alone keeps the connection open, and a filtered reader's position fresh.
                yield b"".join(frames) or _id(position) + b"\n"
                told = time.monotonic()
            if missed:
                return


@get("/events", summary="Events as they are stored, as server-sent events", media_type=_MEDIA_TYPE)
async def events(
    gateway: Backend,
    request: AnyRequest,
    flow: FromQuery[str | None] = None,
    types: Annotated[list[str] | None, QueryParameter(name="type")] = None,
    last_id: Annotated[str | None, HeaderParameter(name="Last-Event-ID")] = None,
) -> Stream:
    asker = access(request)
    kinds = _types(types) - (set() if asker.admin else _ADMIN_ONLY)
    flows, wanted = asker.among(flow), {STREAM_OF_TYPE[kind] for kind in kinds}
    if gateway.events.readers >= MAX_READERS:
        raise Refuse(503, f"this gateway has {MAX_READERS} readers already")

    def shown(item: Item) -> bool:
        return item.type in kinds and (flows is None or any(name in flows for name in item.flows))

    position = await _position(gateway, last_id, wanted)
    frames = _frames(gateway, position, wanted, shown, gaps=last_id == FROM_THE_START)
    return Stream(frames, media_type=_MEDIA_TYPE, headers={"X-Accel-Buffering": "no"})


router = Router("/", route_handlers=[events], tags=["events"])
