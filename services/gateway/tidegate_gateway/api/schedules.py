"""Serves the routes for schedule previews, backfills and the month's usage."""

import asyncio
import hashlib
from datetime import datetime
from itertools import islice

from litestar import Router, get, post
from litestar.params import FromPath, FromQuery
from msgspec import field

from tidegate.basics import times, wall_clock
from tidegate.model import subjects
from tidegate.model.catalog import Catalog
from tidegate.model.events import AppliedFlow, TriggerReceived
from tidegate.project import conversion
from tidegate.project.definitions import Record, Time
from tidegate.project.schedules.preview import PreviewRequest, preview
from tidegate.replies import Backfilled, Preview, Usage
from tidegate.store import run_counts, signals
from tidegate.store.log import TIMEOUT, unique
from tidegate.store.requester import Message
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, json_body, named, takes
from tidegate_gateway.api.idempotency import Claim, Key, once
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import triggers
from tidegate_gateway.projection.usage import report

# A backfill must fit in one atomic batch, so that it is stored whole or not at all.
MAX_BACKFILL = 1000


class BackfillRequest(Record, frozen=True):
    start: Time = field(name="from")
    to: Time


@post(
    "/schedules/preview",
    status_code=200,
    summary="A schedule's next instants",
    operation_class=takes(PreviewRequest),
)
async def preview_schedule(
    gateway: Backend, request: AnyRequest, flow: FromQuery[str | None] = None
) -> Preview:
    wanted = conversion.convert(await json_body(request), PreviewRequest, camel=True)
    catalog, anchor = gateway.service.catalog.current, None
    if flow:
        applied = named(catalog.flows, "flow", flow)
        saved = applied.definition.schedule
        # Saving the same interval again keeps its rhythm.
        if saved and (saved.every, saved.next_run) == (wanted.every, wanted.next_run):
            anchor = applied.anchor
    now = wall_clock.now()
    return Preview(*await asyncio.to_thread(preview, wanted, catalog.timezone, now, anchor))


def _tick_id(claim: Claim, instant: datetime) -> str:
    """Derives a trigger id from the claim, so that a repeated request makes the same ids."""
    bits = hashlib.sha256(f"{claim.id} {instant.timestamp()}".encode()).hexdigest()
    return claim.id[:12] + bits[:20]


def _past_ticks(
    catalog: Catalog, flow: AppliedFlow, wanted: BackfillRequest, claim: Claim
) -> list[TriggerReceived]:
    table, now = catalog.timetable(flow), wall_clock.now()
    if table is None or flow.definition.source:
        raise HttpError(
            409, "only a flow with a schedule and no webhook or topic can be backfilled"
        )
    start, end = (times.parse(text, table.zone.key) for text in (wanted.start, wanted.to))
    if start > min(end, now):
        raise HttpError(400, "from: must be in the past, and not after `to`")
    instants = list(islice(table.between(start, min(end, now)), MAX_BACKFILL + 1))
    if len(instants) > MAX_BACKFILL:
        last = instants[-2].astimezone(table.zone).isoformat()
        raise HttpError(400, f"to: a backfill takes at most {MAX_BACKFILL} instants; end at {last}")
    return [
        TriggerReceived(
            trigger_id=_tick_id(claim, instant),
            kind="backfill",
            received_at=now,
            revision=catalog.revision,
            flow=flow.name,
            due_at=instant,
            actual_runtime=instant,
            last_runtime=before,
        )
        for before, instant in zip([table.before(start), *instants], instants, strict=False)
    ]


async def _already_stored(gateway: Gateway, ids: list[str]) -> list[str] | None:
    return await gateway.projection.find(
        lambda view: [one for one in ids if triggers.whereabouts(view, one)] or None
    )


@post(
    "/flows/{name:str}/backfill",
    status_code=202,
    summary="Run past instants in order",
    operation_class=takes(BackfillRequest),
)
async def backfill(
    gateway: Backend, request: AnyRequest, name: FromPath[str], key: Key = None
) -> Backfilled:
    wanted = conversion.convert(await json_body(request), BackfillRequest, camel=True)
    catalog, log = await gateway.service.catalog.catch_up(), gateway.service.log

    async def store(claim: Claim) -> Backfilled:
        flow = named(catalog.flows, "flow", name)
        events = await asyncio.to_thread(_past_ticks, catalog, flow, wanted, claim)
        ids, queue = [event.trigger_id for event in events], subjects.manual_queue(flow.id)
        if claim.taken_over and (stored := await _already_stored(gateway, ids)):
            return Backfilled(stored)
        if batch := [Message(queue, log.encode(event)) for event in events]:
            # One repeated id makes the broker refuse the whole batch.
            batch[0] = batch[0]._replace(headers=unique(claim.id))
            await log.store_batch(batch, 5 * TIMEOUT)
            await signals.wake(log, queue)
        return Backfilled(ids)

    return await once(gateway, request, key, await request.body(), Backfilled, store)


@get("/usage", summary="This month's runs and run time")
async def get_usage(gateway: Backend) -> Usage:
    catalog = await gateway.service.catalog.catch_up()
    month, start = times.month(wall_clock.now(), catalog.timezone)
    counter = await run_counts.load(gateway.service.log, month)
    return await gateway.projection.search(lambda view: report(view, month, start, counter.runs))


router = Router("/", route_handlers=[preview_schedule, backfill, get_usage], tags=["schedules"])
