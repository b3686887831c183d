"""Serves the routes that retry, replay, discard or erase many triggers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from itertools import groupby
from operator import itemgetter

from litestar import Router, post

from tidegate.basics import wall_clock
from tidegate.basics.statuses import Status
from tidegate.model.outcomes import DISCARDED
from tidegate.project import conversion
from tidegate.replies import Affected, Handled, Passed
from tidegate.store import parking, pauses
from tidegate.store.log import TIMEOUT
from tidegate.store.objects import ERASED, PURGED
from tidegate_gateway.actions import discarding, erasing, parked_batches, replays, retries
from tidegate_gateway.actions.finding import Finder
from tidegate_gateway.api import acts
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, access, json_body, takes
from tidegate_gateway.api.idempotency import Claim, Key, once
from tidegate_gateway.api.triggers import filter_of
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import selection, to_erase
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.selection import Chosen, Matched, Selection
from tidegate_gateway.projection.triggers import UNKNOWN

_CATCH_UP_SECONDS = 10
_QUESTIONS_SHOWN = 5


async def _carry_out(
    gateway: Gateway,
    request: AnyRequest,
    key: str | None,
    act: Callable[[Matched, Claim], Awaitable[Handled]],
) -> Handled:
    wanted = conversion.convert(await json_body(request), Selection, camel=True)

    wanted.check_filled()
    by_filter = filter_of(gateway, access(request), wanted)

    async def work(claim: Claim) -> Handled:
        if not await gateway.projection.catch_up(_CATCH_UP_SECONDS):
            raise Behind
        finder = Finder(gateway.service.log, gateway.projection)
        with_text = await finder.every(by_filter, wanted.q, wanted.ids) if wanted.q else None
        handled = await act(Matched(wanted, with_text), claim)
        if handled.items and not wanted.dry_run:
            flow = handled.flows[0] if len(handled.flows) == 1 else None
            ids = [item.id for item in handled.items]
            acts.describe(request, flow=flow, trigger_ids=ids)
        return handled

    key = None if wanted.dry_run else key
    return await once(gateway, request, key, await request.body(), Handled, work)


def _question(
    wanted: Selection, chosen: list[Chosen], advice: str, more: Iterable[str] = ()
) -> str | None:
    """Returns the open questions for a dry run, and refuses a real request that has any."""
    asked = [*more, *(one.question for one in chosen if one.question)]
    if len(asked) > _QUESTIONS_SHOWN:
        asked[_QUESTIONS_SHOWN:] = [f"The same goes for {len(asked) - _QUESTIONS_SHOWN} more"]
    question = "\n".join(f"{line}." for line in asked)
    if question and not wanted.dry_run:
        raise HttpError(409, f"{question}\n{advice}")
    return question or None


def _handled(
    wanted: Selection, items: list[Affected], passed: list[Passed], question: str | None
) -> Handled:
    """Fails if nothing could be done with the triggers that were named or that have expired."""
    if not items and (
        gone := next((one for one in passed if one.reason in (PURGED, ERASED)), None)
    ):
        raise HttpError(410, gone.reason)
    if wanted.ids and not (items or wanted.filtered):
        status = 404 if passed[0].reason == UNKNOWN else 409
        raise HttpError(status, f"{passed[0].id[:64]}: {passed[0].reason}")
    return Handled(len(items), items, passed, question)


@post(
    "/replay",
    status_code=200,
    summary="Run finished triggers again, as new ones",
    operation_class=takes(Selection),
)
async def replay(gateway: Backend, request: AnyRequest, key: Key = None) -> Handled:
    service = gateway.service

    async def act(matched: Matched, claim: Claim) -> Handled:
        wanted = matched.wanted
        chosen, passed = await gateway.projection.search(
            lambda view: selection.for_replay(view, matched)
        )
        advice = 'Send "again": true to replay it all the same, or name another "flow".'
        units, split = await parked_batches.sort_out(
            service.log, service.catalog.current, chosen, from_start=wanted.from_start
        )
        question, items = _question(wanted, chosen, advice, [] if wanted.again else split), []

        def occasion(one: Chosen) -> str:
            # A request that was cut off must not take its own replay for an earlier one.
            return claim.id if key and wanted.again and not one.parked_by else one.follows

        work = replays.Replay(service.log, service.catalog, occasion, from_start=wanted.from_start)
        for unit in units:
            if not wanted.dry_run:
                await work.of(unit)
            group = unit.members[0].id if unit.whole else None
            for one in unit.members:
                if one.id in work.gone:
                    passed.append(Passed(one.id, work.gone[one.id]))
                else:
                    items.append(Affected(one.id, work.new_ids.get(one.id, []), one.names, group))
        return _handled(wanted, items, passed, question)

    return await _carry_out(gateway, request, key, act)


@post(
    "/discard",
    status_code=200,
    summary="Drop waiting, delayed, paused or parked triggers",
    operation_class=takes(Selection),
)
async def discard(gateway: Backend, request: AnyRequest, key: Key = None) -> Handled:
    return await _carry_out(gateway, request, key, lambda matched, _: _discard(gateway, matched))


async def _discard(gateway: Gateway, matched: Matched, *, all_flows: bool = False) -> Handled:
    service, wanted = gateway.service, matched.wanted
    chosen, passed, discards = await gateway.projection.search(
        lambda view: selection.for_discard(view, matched, all_flows=all_flows)
    )
    question = _question(wanted, chosen, 'Name the one you mean in "flow", or several in "flows".')

    if not wanted.dry_run:
        await discarding.store(service.log, service.catalog, discards)
        for one in chosen:
            for flow_id in one.parked_by:
                await parking.end_parking(service.log, flow_id, one.id, Status.SKIPPED, DISCARDED)
        paused = sorted(pause for one in chosen for pause in one.paused)
        for flow_id, some in groupby(paused, itemgetter(0)):
            seqs = [seq for _, seq in some]
            await pauses.discard(service.log, gateway.paused, flow_id, seqs, DISCARDED)
        if any(one.due_at and one.due_at <= wall_clock.now() for one in chosen):
            # A scheduler may be releasing a due trigger right now, so wait until that is over.
            await asyncio.sleep(TIMEOUT)
        if not await gateway.projection.catch_up(_CATCH_UP_SECONDS):
            detail = "the discard is stored, but status is too far behind to confirm it"
            raise HttpError(503, detail)
        chosen, too_late = await gateway.projection.search(
            lambda view: selection.confirmed(view, chosen)
        )
        passed += too_late
    return _handled(wanted, [Affected(one.id, [], one.names) for one in chosen], passed, question)


@post(
    "/retry",
    status_code=200,
    summary="Try held or waiting triggers now",
    operation_class=takes(Selection),
)
async def retry_many(gateway: Backend, request: AnyRequest, key: Key = None) -> Handled:
    projection = gateway.projection

    async def act(matched: Matched, _claim: Claim) -> Handled:
        chosen, passed = await projection.search(lambda view: selection.for_retry(view, matched))
        items = []
        for one in chosen:
            try:
                for flow in () if matched.wanted.dry_run else one.flows:
                    await retries.request(gateway.service.catalog, projection, one.id, flow)
                items.append(one)
            except HttpError as refusal:
                passed.append(Passed(one.id, refusal.detail))
        return _handled(matched.wanted, items, passed, None)

    return await _carry_out(gateway, request, key, act)


@post(
    "/erase",
    status_code=200,
    summary="Remove triggers' content for good, and discard those that wait",
    operation_class=takes(Selection),
)
async def erase(gateway: Backend, request: AnyRequest, key: Key = None) -> Handled:
    log, projection = gateway.service.log, gateway.projection

    async def act(matched: Matched, _claim: Claim) -> Handled:
        chosen, passed = await projection.search(lambda view: to_erase.choose(view, matched))
        if not matched.wanted.dry_run:
            await erasing.forget_journals(log, projection, chosen)
            if still_open := [one.status.id for one in chosen if to_erase.is_open(one)]:
                named = Matched(Selection(ids=still_open, once=True))
                await _discard(gateway, named, all_flows=True)
            stored = await erasing.store(log, projection, [one.status.id for one in chosen])
            chosen, passed = stored.taken, passed + stored.passed
            acts.describe(request, trigger_ids=[one.status.id for one in chosen], stands=True)
            await erasing.until_done(projection, stored)
        items = [Affected(f.status.id, [], [run.flow for run in f.status.runs]) for f in chosen]
        return _handled(matched.wanted, items, passed, None)

    return await _carry_out(gateway, request, key, act)


router = Router("/triggers", route_handlers=[retry_many, replay, discard, erase], tags=["triggers"])
