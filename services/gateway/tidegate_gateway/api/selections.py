"""Routes that replay or discard triggers."""

from litestar import Router, post

from tidegate import set_aside, shapes
from tidegate.catalog import Catalog
from tidegate.events import TriggersDiscarded
from tidegate.objects import Gone
from tidegate.replies import Affected, Handled, Passed
from tidegate.statuses import Status
from tidegate_gateway import replays
from tidegate_gateway.api.backend import AnyRequest, Backend, Gateway, json_body, takes
from tidegate_gateway.problems import Refuse
from tidegate_gateway.projection import selection
from tidegate_gateway.projection.reader import Behind
from tidegate_gateway.projection.selection import Selection
from tidegate_gateway.projection.triggers import DISCARDED

_DISCARDS_PER_EVENT = 2000
_CATCH_UP_SECONDS = 10


async def _wanted(gateway: Gateway, request: AnyRequest) -> Selection:
    wanted = shapes.convert(await json_body(request), Selection, camel=True)
    if not await gateway.projection.catch_up(_CATCH_UP_SECONDS):
        raise Behind
    return wanted


def _handled(wanted: Selection, items: list[Affected], passed: list[Passed]) -> Handled:
    """Fails if nothing could be done with the triggers that were named or that have expired."""
    expired = [one for one in passed if one.reason == str(Gone())]
    if expired and not items:
        raise Gone
    if wanted.ids and not (items or wanted.filtered):
        status = 404 if passed[0].reason == selection.UNKNOWN else 409
        raise Refuse(status, f"{passed[0].id[:64]}: {passed[0].reason}")
    return Handled(len(items), items, passed)


@post(
    "/replay",
    status_code=200,
    summary="Run finished triggers again, as new ones",
    operation_class=takes(Selection),
)
async def replay(gateway: Backend, request: AnyRequest) -> Handled:
    wanted, service = await _wanted(gateway, request), gateway.service
    chosen, passed = await gateway.projection.search(
        lambda view: selection.for_replay(view, wanted)
    )
    items = []
    for one in chosen:
        try:
            new_ids = (
                []
                if wanted.dry_run
                else await replays.replay(service.log, service.catalog.current, one)
            )
            items.append(Affected(one.id, new_ids))
        except Gone as error:
            passed.append(Passed(one.id, str(error)))
    return _handled(wanted, items, passed)


@post(
    "/discard",
    status_code=200,
    summary="Drop waiting, delayed or parked triggers",
    operation_class=takes(Selection),
)
async def discard(gateway: Backend, request: AnyRequest) -> Handled:
    wanted, service = await _wanted(gateway, request), gateway.service
    chosen, passed, discards = await gateway.projection.search(
        lambda view: selection.for_discard(view, wanted)
    )

    async def next_event(_catalog: Catalog) -> TriggersDiscarded:
        return TriggersDiscarded(discards[:_DISCARDS_PER_EVENT])

    while discards and not wanted.dry_run:
        await service.catalog.change(next_event)
        del discards[:_DISCARDS_PER_EVENT]
    for one in () if wanted.dry_run else chosen:
        for flow_id in one.parked_by:
            await set_aside.end_parking(service.log, flow_id, one.id, Status.SKIPPED, DISCARDED)
    await gateway.projection.catch_up()
    return _handled(wanted, [Affected(one.id) for one in chosen], passed)


router = Router("/triggers", route_handlers=[replay, discard], tags=["triggers"])
