"""Serves the lists of runs and of triggers. Their whole state is in the address."""

from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from litestar import get
from litestar.params import FromQuery

from tidegate.basics import wall_clock
from tidegate.basics.errors import Invalid
from tidegate.basics.statuses import Status
from tidegate.replies import Page as Listed
from tidegate_gateway.api import triggers
from tidegate_gateway.api.backend import AnyRequest, Backend, Cursor, access, before
from tidegate_gateway.api.triggers import FILTERED, InQuery
from tidegate_gateway.console.pages.search import search_page
from tidegate_gateway.console.rendering import ROWS, Page, page, query
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import runs, search
from tidegate_gateway.projection.filters import Asked, Filter, status_named
from tidegate_gateway.projection.snapshot import Snapshot

Trail = FromQuery[str]

_LONGEST_TRAIL = 100
_RANGES = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}


def _given(asked: Asked) -> dict[str, Any]:
    parts = msgspec.structs.asdict(asked).items()
    return {name: value for name, value in parts if value not in (None, "", [])}


def _address(given: dict[str, Any], **changes: object) -> str:
    return f"?{query(**given | changes)}"


def _paging(
    given: dict[str, Any], cursor: str | None, trail: str, following: str | None
) -> dict[str, str]:
    """Lists are read newest first, so the way back is the trail of the cursors that led here."""
    earlier, links = [one for one in trail.split(".") if one], {}
    if cursor:
        links["newest"] = _address(given)
    if cursor and earlier:
        back = None if earlier[-1] == "top" else earlier[-1]
        links["newer"] = _address(given, cursor=back, trail=".".join(earlier[:-1]))
    if following:
        onward = [*earlier, cursor or "top"][-_LONGEST_TRAIL:]
        links["older"] = _address(given, cursor=following, trail=".".join(onward))
    return links


def _as_refusal(error: Invalid | HttpError) -> HttpError:
    """A bad filter is shown in its form, where it can be mended."""
    return HttpError.invalid(error) if isinstance(error, Invalid) else error


@get("/runs")
async def run_list(
    gateway: Backend,
    request: AnyRequest,
    flow: FromQuery[str | None] = None,
    status: FromQuery[str | None] = None,
    cursor: Cursor = None,
    trail: Trail = "",
) -> Page:
    asker, given = access(request), _given(Asked(flow=flow, status=status))

    def read(view: Snapshot) -> Listed[Any]:
        found = runs.search(view, asker.among(flow), status_named(status), before(cursor), ROWS)
        return Listed(list(map(asker.run, found.items)), found.next)

    try:
        found, refusal = await gateway.projection.search(read), None
    except (Invalid, HttpError) as error:
        found, refusal = Listed([], None), _as_refusal(error)
    return page(
        request,
        "history",
        refusal.status if refusal else 200,
        given=given,
        found=found,
        refusal=refusal,
        paging=_paging(given, cursor, trail, found.next),
        flows=sorted(gateway.service.catalog.current.flows),
        statuses=list(Status),
    )


def _verbs(wanted: Filter) -> list[str]:
    """Returns the actions that can apply to what the filter finds."""
    status, is_open = wanted.status, bool(wanted.parked or wanted.held)
    waits = status in (None, Status.QUEUED) and not wanted.parked
    may_be_parked = status in (None, Status.ERROR) and not wanted.held
    applies = {
        "retry": waits,
        "replay": not wanted.held and (status is None or status.final),
        "restart": may_be_parked and bool(status or wanted.parked or wanted.cause),
        "discard": is_open or waits or may_be_parked or status is Status.SCHEDULED,
    }
    return [verb for verb, does in applies.items() if does]


def _on_the_clock(time: datetime | None, zone: str) -> str:
    return f"{time.astimezone(ZoneInfo(zone)):%Y-%m-%dT%H:%M:%S}" if time else ""


@get("/triggers", dependencies=FILTERED)
async def trigger_list(
    gateway: Backend, request: AnyRequest, asked: InQuery, cursor: Cursor = None, trail: Trail = ""
) -> Page:
    catalog, given = gateway.service.catalog.current, _given(asked)
    asker, refusal = access(request), None
    try:
        wanted = triggers.filter_of(gateway, asker, asked)
        found = await triggers.page_of(gateway, asker, wanted, asked.q, ROWS, cursor)
    except (Invalid, HttpError) as error:
        wanted, found, refusal = Filter(), Listed([], None), _as_refusal(error)
    zone, reached, now = catalog.timezone, None, wall_clock.now().replace(second=0, microsecond=0)
    if asked.q and found.next:
        reached = gateway.projection.read(lambda view: search.received_at(view, before(found.next)))
    # A range is given by its start, so that a shared link still shows the same triggers later.
    starts = {name: f"{now - span:%Y-%m-%dT%H:%MZ}" for name, span in _RANGES.items()}
    return page(
        request,
        "triggers",
        refusal.status if refusal else 200,
        given=given,
        found=found,
        refusal=refusal,
        reached=reached,
        paging=_paging(given, cursor, trail, found.next),
        ranges={name: _address(given, since=at, until=None) for name, at in starts.items()},
        clock={name: _on_the_clock(getattr(wanted, name), zone) for name in ("since", "until")},
        filter_zone=zone,
        verbs=_verbs(wanted),
        flows=sorted(catalog.flows),
        webhooks=sorted(set(catalog.webhooks) - set(catalog.topics)),
        topics=sorted(catalog.topics),
        statuses=list(Status),
    )


handlers = [run_list, trigger_list, search_page]
