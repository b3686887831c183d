"""Serves a trigger's page, and what it loads and offers for download."""

import contextlib
import re
from functools import partial
from typing import Any
from urllib.parse import quote

from litestar import Response, get
from litestar.params import FromPath

from tidegate.basics.statuses import SUCCEEDED
from tidegate.replies import LogLine
from tidegate.store.objects import Gone
from tidegate_gateway.access.roles import Access
from tidegate_gateway.api import triggers
from tidegate_gateway.api.backend import AnyRequest, Backend, access
from tidegate_gateway.console import payloads
from tidegate_gateway.console.pages.search import to_whole_id
from tidegate_gateway.console.rendering import Page, page
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import timelines
from tidegate_gateway.projection import triggers as trigger_queries
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.snapshot import Snapshot

# The download is made in memory, and a trigger that is retried for days can write without end.
_MOST_LINES = 200_000


def _story(view: Snapshot, asker: Access, trigger_id: str) -> dict[str, Any] | None:
    found = trigger_queries.detail(view, trigger_id, output=0)
    if (trigger := found and asker.trigger(found)) is None:
        return None
    unfinished = (run for run in trigger.runs if run.status not in SUCCEEDED)
    flows = filter(None, (view.catalog.flows.get(run.flow) for run in unfinished))
    related = (trigger.replay_of, trigger.caused_by, trigger.superseded_by)
    return {
        "trigger": trigger,
        "timeline": timelines.of(view, trigger),
        "related": {t.id: t for t in trigger_queries.statuses(view, list(filter(None, related)))},
        "replayer": timelines.replayer(view, trigger),
        "inactive": [flow.name for flow in flows if view.why_inactive(flow)],
        "topics": view.catalog.topics,
    }


@get("/triggers/{trigger_id:str}")
async def trigger_page(gateway: Backend, request: AnyRequest, trigger_id: FromPath[str]) -> Page:
    if onward := await to_whole_id(gateway, "triggers", trigger_id):
        return onward
    asker = access(request)
    search = partial(gateway.projection.search, lambda view: _story(view, asker, trigger_id))
    with contextlib.suppress(Behind):
        if story := await search():
            return page(request, "trigger", **story)
    # This tells a trigger that was lost, or is not projected yet, from one that never was.
    await triggers.detail_of(gateway, asker, trigger_id, lines=0)
    if (story := await search()) is None:
        raise HttpError(404, trigger_queries.UNKNOWN)
    return page(request, "trigger", **story)


@get("/triggers/{trigger_id:str}/request")
async def request_fragment(
    gateway: Backend, request: AnyRequest, trigger_id: FromPath[str]
) -> Page:
    try:
        event = await triggers.payload_of(gateway, trigger_id)
        preview = await payloads.preview(gateway.service.log, event)
    except Gone as why:
        return page(request, "request", gone=str(why))
    return page(request, "request", gone=None, event=event, preview=preview)


def _download(name: str, content: bytes) -> Response[bytes]:
    """The content's own type is never used, because a browser might render it."""
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    disposition = f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"
    headers = {"Content-Disposition": disposition}
    return Response(content, media_type="application/octet-stream", headers=headers)


@get("/triggers/{trigger_id:str}/parts/{number:int}")
async def part_download(
    gateway: Backend, trigger_id: FromPath[str], number: FromPath[int]
) -> Response[bytes]:
    event = await triggers.payload_of(gateway, trigger_id)
    if (part := await payloads.part(gateway.service.log, event, number)) is None:
        raise HttpError(404, "the trigger's body has no such part")
    return _download(*part)


def _as_text(line: LogLine) -> str:
    place = " ".join(filter(None, (line.flow, f"step {line.step}" if line.step else None)))
    time = line.time.isoformat(timespec="milliseconds")
    return f"{time} {line.level:7} {place and f'[{place}] '}{line.message}\n"


@get("/triggers/{trigger_id:str}/log")
async def log_download(
    gateway: Backend, request: AnyRequest, trigger_id: FromPath[str]
) -> Response[bytes]:
    def read(view: Snapshot) -> bytes:
        found = trigger_queries.detail(view, trigger_id, _MOST_LINES)
        lines = list(map(_as_text, found.log if found else ()))
        if len(lines) > _MOST_LINES:
            lines.insert(0, f"Output before the last {_MOST_LINES:,} lines may be left out.\n")
        return "".join(lines).encode(errors="replace")

    trigger = await triggers.detail_of(gateway, access(request), trigger_id, lines=0)
    return _download(f"{trigger.id}.log", await gateway.projection.search(read))


handlers = [trigger_page, request_fragment, part_download, log_download]
