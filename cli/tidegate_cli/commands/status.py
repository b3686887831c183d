"""Commands that show and steer a running Tidegate."""

import time
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from tidegate.basics.statuses import Status
from tidegate.replies import ApiError, Page, RunDetail, TriggerDetail
from tidegate_cli import show
from tidegate_cli.commands import connect, options
from tidegate_cli.commands.filters import Filters, takes_filter

if TYPE_CHECKING:
    from tidegate.client import Client

commands = typer.Typer()

Limit = Annotated[int, options.flag("limit", "How many at most.", min=1)]


@commands.command()
def flows(json: options.Json = False) -> None:
    """List flows: whether they are active, what waits, runs or is paused, and held keys."""
    items = list(connect.client().flows())
    return show.as_json(Page(items, None)) if json else show.flows(items)


@commands.command()
def held(flow: options.FlowName, json: options.Json = False) -> None:
    """List a flow's held keys, oldest first, each with the trigger that has failed."""
    items = list(connect.client().held(flow))
    return show.as_json(Page(items, None)) if json else show.held(items)


@commands.command()
def failures(flow: options.FlowFilter = None, json: options.Json = False) -> None:
    """List parked, held and retrying triggers, grouped by cause."""
    items = list(connect.client().failures(flow))
    return show.as_json(Page(items, None)) if json else show.failures(items)


@commands.command()
def acts(
    by: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    flow: options.FlowFilter = None,
    limit: Limit = 20,
    json: options.Json = False,
) -> None:
    """List what people have done, newest first."""
    items = list(islice(connect.client().acts(by, flow), limit))
    return show.as_json(Page(items, None)) if json else show.acts(items)


@commands.command()
def topics(json: options.Json = False) -> None:
    """List topics with their flows, and the subjects that subscribers read."""
    items = list(connect.client().topics())
    return show.as_json(Page(items, None)) if json else show.topics(items)


@commands.command()
def emit(
    topic: str,
    body: Annotated[str, typer.Argument(metavar="JSON")],
    id: Annotated[str | None, typer.Option(help="A repeat of this id is dropped.")] = None,
) -> None:
    """Add an event to a topic."""
    try:
        event = msgspec.json.Decoder(float_hook=Decimal).decode(body)
    except msgspec.DecodeError as error:
        raise typer.BadParameter(f"an event must be JSON: {error}") from None
    added = connect.client().emit(topic, event, id)
    show.say(f"It is trigger {added}" if added else "An event with this id was added before")


@commands.command()
def state(
    flow: str,
    key: Annotated[
        str | None, typer.Option(help="The value of the webhook's or topic's key.")
    ] = None,
    new: Annotated[str | None, typer.Option("--set", metavar="JSON", help="Replace it.")] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Empty it.")] = False,
    _json: Annotated[bool, typer.Option("--json", help="It prints JSON in any case.")] = False,
) -> None:
    """Show or change what a flow keeps in ctx.state."""
    client = connect.client()
    if new is None and not delete:
        if not (found := client.state(flow, key)) and key is None:
            show.complain("If the flow's webhook or topic has a key, give its value with --key.")
        return show.as_json(found)
    if new is not None and delete:
        raise typer.BadParameter("give either --set or --delete")
    try:
        value = msgspec.json.Decoder(dict, float_hook=Decimal).decode("{}" if new is None else new)
    except msgspec.DecodeError as error:
        raise typer.BadParameter(f"--set takes a JSON object: {error}") from None
    return show.as_json(client.set_state(flow, value, key))


@commands.command()
def webhooks(json: options.Json = False) -> None:
    """List webhooks with their addresses."""
    items = list(connect.client().webhooks())
    return show.as_json(Page(items, None)) if json else show.webhooks(items)


@commands.command()
def runs(
    name: Annotated[str | None, typer.Argument(metavar="[FLOW]")] = None,
    flow: options.FlowFilter = None,
    status: options.StatusFilter = None,
    limit: Limit = 20,
    json: options.Json = False,
) -> None:
    """List the latest runs."""
    items = list(islice(connect.client().runs(flow=name or flow, status=status), limit))
    return show.as_json(Page(items, None)) if json else show.runs(items)


@commands.command()
@takes_filter
def status(
    filters: Filters,
    identifier: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A trigger's or a run's id.")
    ] = None,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Wait until the trigger has ended.")
    ] = 0,
    limit: Limit = 20,
    json: options.Json = False,
) -> None:
    """Show a trigger's steps, result and log, or a run. Without an id, list the latest triggers."""
    client = connect.client()
    if identifier is None:
        items = list(islice(client.triggers(**filters, limit=min(limit, 1000)), limit))
        return (
            show.as_json(Page(items, None)) if json else show.triggers(items, filters.get("flow"))
        )
    found = _look_up(client, identifier.strip())
    deadline = time.monotonic() + wait
    while isinstance(found, TriggerDetail) and not found.at_rest and time.monotonic() < deadline:
        found = client.trigger(found.id, wait=max(deadline - time.monotonic(), 0))
    if json:
        return show.as_json(found)
    return show.trigger(found) if isinstance(found, TriggerDetail) else show.run(found)


@commands.command()
def activate(flow: options.FlowName, json: options.Json = False) -> None:
    """Reload Python code, resume a flow at the head of its queue, and try its held keys."""
    result = connect.client().activate(flow)
    return show.as_json(result) if json else show.flows([result])


@commands.command()
def deactivate(flow: options.FlowName, json: options.Json = False) -> None:
    """Stop a flow after its current cycle. Its webhook or topic keeps accepting."""
    result = connect.client().deactivate(flow)
    return show.as_json(result) if json else show.flows([result])


@commands.command()
def cancel(
    identifier: Annotated[
        str, typer.Argument(metavar="ID", help="A run's id, or that of its running trigger.")
    ],
    flow: Annotated[
        str | None, typer.Option(help="Which flow's cycle, if several run the trigger.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Roll back a trigger's cycle, or all that a run has in progress. They end CANCELLED."""
    client = connect.client()
    found = _look_up(client, identifier.strip())
    if isinstance(found, TriggerDetail):
        run = client.cancel(_running_run_id(found, flow), found.id)
    elif flow in (None, found.flow):
        run = client.cancel(found.id)
    else:
        raise ApiError(409, f"that is a run of {found.flow}; nothing was cancelled")
    (show.as_json if json else show.run)(run)
    if any(cycle.id == found.id for cycle in run.triggers):
        if not (json or run.status.final):
            show.say(f"Trigger {found.id} is CANCELLED. The run goes on with its other cycles.")
    elif not run.status.final:
        show.complain("Not cancelled yet. The request stands until the run's runner answers.")


def _running_run_id(trigger: TriggerDetail, flow: str | None) -> str:
    runs = [run for run in trigger.runs if flow in (None, run.flow)]
    running = {run.flow: run.run_id for run in runs if run.status is Status.RUNNING and run.run_id}
    if len(running) > 1:
        choices = " or ".join(f"--flow {name}" for name in running)
        raise ApiError(409, f"several flows are running the trigger; choose with {choices}")
    if not running:
        own = f"{runs[0].status} in {flow}" if runs else f"not for {flow}"
        state = own if flow else trigger.status
        hint = "" if trigger.status.final else "; `tidegate discard` drops one that waits"
        raise ApiError(409, f"the trigger is {state}, so there is no run to cancel{hint}")
    return running.popitem()[1]


def _look_up(client: "Client", identifier: str) -> TriggerDetail | RunDetail:
    for find in (client.trigger, client.run):
        try:
            return find(identifier)
        except ApiError as error:
            if error.status != 404:
                raise
    raise ApiError(404, f"there is no trigger or run with the id {identifier}")
