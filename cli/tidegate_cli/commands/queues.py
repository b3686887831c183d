"""Commands that replay or discard triggers."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from tidegate.replies import ApiError, Handled, Passed
from tidegate_cli.commands import connect, options, show

commands = typer.Typer()

_BATCH_SIZE = 500
_REASONS_SHOWN = 10

Call = Callable[..., Handled]
Filters = dict[str, str | None]
Ids = Annotated[list[str] | None, typer.Argument(help="Triggers' ids; or use a filter.")]
Webhook = Annotated[str | None, typer.Option(help="Only this webhook's.")]
Topic = Annotated[str | None, typer.Option(help="Only this topic's.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help="Received from then.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Received before then.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


@commands.command()
def replay(
    ids: Ids = None,
    flow: options.FlowFilter = None,
    webhook: Webhook = None,
    topic: Topic = None,
    status: options.StatusFilter = None,
    since: Since = None,
    until: Until = None,
    from_start: Annotated[
        bool,
        typer.Option("--from-start", help="Repeat the steps in a parked trigger's journal too."),
    ] = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Run finished or parked triggers again, as new triggers."""
    filters = {"flow": flow, "webhook": webhook, "topic": topic}
    filters |= {"status": status, "since": since, "until": until}
    call, found = _dry_run(partial(connect.client().replay, from_start=from_start), ids, filters)
    if found.count and not yes and (found.question or not ids):
        _confirm(f"Replay {found.count} triggers{' from the start' * from_start}?", found, filters)
    again = bool(found.question)
    _report("Replayed", _in_batches(partial(call, again=again), found, "replay"), json)


@commands.command()
def discard(
    ids: Ids = None,
    flow: options.FlowFilter = None,
    webhook: Webhook = None,
    topic: Topic = None,
    status: options.StatusFilter = None,
    since: Since = None,
    until: Until = None,
    all_flows: Annotated[
        bool, typer.Option("--all-flows", help="For every flow that has yet to finish them.")
    ] = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Drop waiting, delayed, paused or parked triggers."""
    filters = {"flow": flow, "webhook": webhook, "topic": topic}
    filters |= {"status": status, "since": since, "until": until}
    call, found = _dry_run(connect.client().discard, ids, filters)
    if found.question and not all_flows:
        choices = ", ".join(f"--flow {name}" for name in found.flows)
        raise ApiError(409, f"{found.question}\nChoose with {choices} or --all-flows.")
    if found.count and not (yes or ids):
        _confirm(f"Discard {found.count} triggers?", found, filters)
    _report("Discarded", _in_batches(call, found, "discard"), json)


def _dry_run(act: Call, ids: list[str] | None, filters: Filters) -> tuple[Call, Handled]:
    """Returns the call and what it would affect. It keeps the filter, as triggers may change."""
    selection = dict(filters)
    if topic := selection.pop("topic"):
        if selection["webhook"]:
            raise typer.BadParameter("give either --webhook or --topic")
        # The API has one filter for both, since their names are unique.
        selection["webhook"] = topic
    call = partial(act, **selection, once=not ids)
    return call, call(ids=ids or None, dry_run=True)


def _confirm(question: str, found: Handled, filters: Filters) -> None:
    lines = [question]
    if given := [f"{name} {value}" for name, value in filters.items() if value]:
        lines.append(f"Filter: {', '.join(given)}")
    lines += [f"For: {', '.join(found.flows) or 'no flow yet'}", found.question or ""]
    show.complain("\n".join(filter(None, lines)))
    typer.confirm("Go on?", abort=True, err=True)


def _report(done: str, result: Handled, json: bool) -> None:
    if json:
        return show.as_json(result)
    for item in result.items if result.count <= _REASONS_SHOWN else ():
        flows = f" for {', '.join(item.flows)}" if item.flows else ""
        show.say(" -> ".join([item.id, *item.trigger_ids]) + flows)
    for passed in result.passed_over[:_REASONS_SHOWN]:
        show.complain(f"{passed.id}: {passed.reason}")
    return show.say(f"{done}: {result.count}. Passed over: {len(result.passed_over)}.")


def _in_batches(call: Call, found: Handled, verb: str) -> Handled:
    from rich.console import Console
    from rich.progress import track

    result = Handled(0, [], found.passed_over)
    # Each batch is for the flows that were shown, or for none if its webhook has none.
    groups = [
        ([item.id for item in found.items if item.flows], found.flows),
        ([item.id for item in found.items if not item.flows], []),
    ]
    batches = [
        (ids[start : start + _BATCH_SIZE], flows)
        for ids, flows in groups
        for start in range(0, len(ids), _BATCH_SIZE)
    ]
    refusal, console = None, Console(stderr=True)
    for batch, flows in track(batches, verb, console=console, disable=not sys.stderr.isatty()):
        try:
            handled = call(ids=batch, flows=flows)
        except ApiError as error:
            if error.status not in (404, 409, 410):
                raise
            refusal, handled = error, Handled(0, [], [Passed(i, str(error)) for i in batch])
        result.items += handled.items
        result.passed_over += handled.passed_over
    if refusal and not result.items:
        raise refusal
    result.count = len(result.items)
    return result
