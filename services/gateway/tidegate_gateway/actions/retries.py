"""Asks the runners to try a trigger now that is held or waits for a retry."""

from functools import partial

from msgspec.structs import replace

from tidegate.basics.statuses import Status
from tidegate.model.catalog import Catalog, ignores_switch
from tidegate.model.events import AppliedFlow, Failure, RetryRequested
from tidegate.replies import TriggerRun
from tidegate.store.live_catalog import LiveCatalog
from tidegate_gateway.http.problems import HttpError
from tidegate_gateway.projection import triggers, unfinished
from tidegate_gateway.projection.reader import Behind, Projection
from tidegate_gateway.projection.snapshot import Snapshot

_CATCH_UP_SECONDS = 10


async def request(
    live: LiveCatalog, projection: Projection, trigger_id: str, flow: str | None
) -> None:
    """Raises HttpError, which says what to do instead, if no flow can try the trigger now."""
    began = (await live.catch_up()).revision
    if not await projection.catch_up(_CATCH_UP_SECONDS):
        raise Behind
    for applied, failure in projection.read(lambda view: _failures(view, trigger_id, flow)):
        # A request that was stored since this one began stands for both, even if its attempt has
        # already failed.
        known = replace(failure, activation=min(failure.activation, began))
        await live.change(partial(_event, applied, trigger_id, known))


async def _event(
    flow: AppliedFlow, trigger_id: str, failure: Failure, catalog: Catalog
) -> RetryRequested | None:
    if catalog.is_released(flow, failure):
        return None
    return RetryRequested(flow.name, flow.id, trigger_id, failure.seq)


def _failures(
    view: Snapshot, trigger_id: str, name: str | None
) -> list[tuple[AppliedFlow, Failure]]:
    """Returns each flow that can try the trigger now, with the failure that it waits after."""
    if (known := triggers.by_id(view, trigger_id)) is None:
        raise HttpError(404, triggers.UNKNOWN)
    trigger, found, refusals = known.status, [], []
    for run in (run for run in trigger.runs if name in (None, run.flow)):
        row = known.row(run.flow)
        queue, seq = row["subject"], row["seq"]
        flow = view.catalog.flows.get(run.flow) if run.status is Status.QUEUED else None
        key = flow and unfinished.key_of(view, flow, queue, seq, row["key"])
        failure = key.failure if key and key.first == seq else None
        if flow and view.why_inactive(flow) and not ignores_switch(queue):
            refusals.append(f'flow "{run.flow}" is inactive; activate it, which tries all it holds')
        elif flow and failure and (failure.held or failure.retry_at):
            found.append((flow, failure))
        else:
            refusals.append(f'in flow "{run.flow}" {_why_not(run)}')
    if found:
        return found
    if name and not refusals:
        raise HttpError(409, f'the trigger is not for flow "{name}"')
    raise HttpError(409, "\n".join(refusals) or f"it is {trigger.status}, and no flow has tried it")


def _why_not(run: TriggerRun) -> str:
    if run.parked:
        return "it is parked; replay it"
    if run.status.final:
        return f"it has ended {run.status}; to run it again, replay it"
    if run.status is Status.RUNNING:
        return "it is running; wait for that attempt, or cancel it"
    if run.behind:
        return f"it waits behind trigger {run.behind}; retry or discard that one"
    return f"it is not held and waits for no retry, but for {run.waiting_for}"
