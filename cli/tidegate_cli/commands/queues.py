"""Commands that retry, replay, discard or erase triggers."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Annotated

import typer

from tidegate.replies import Affected, ApiError, Handled, Passed
from tidegate_cli import progress, show
from tidegate_cli.commands import connect, options
from tidegate_cli.commands.filters import Filters, takes_filter

commands = typer.Typer()

_BATCH_SIZE = 500
_REASONS_SHOWN = 10

Call = Callable[..., Handled]
Ids = Annotated[list[str] | None, typer.Argument(help="Triggers' ids; or use a filter.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


@commands.command()
@takes_filter
def replay(
    filters: Filters,
    ids: Ids = None,
    from_start: Annotated[
        bool,
        typer.Option("--from-start", help="Repeat the steps in a parked trigger's journal too."),
    ] = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Run finished or parked triggers again, as new triggers."""
    call, found = _dry_run(partial(connect.client().replay, from_start=from_start), ids, filters)
    if found.count and not yes and (found.question or not ids):
        _confirm(f"Replay {_counted(found)}{' from the start' * from_start}?", found, filters)
    again = bool(found.question)
    _report("Replayed", _in_batches(partial(call, again=again), found, "Replaying"), json)


@commands.command()
@takes_filter
def discard(
    filters: Filters,
    ids: Ids = None,
    all_flows: Annotated[
        bool, typer.Option("--all-flows", help="For every flow that has yet to finish them.")
    ] = False,
    yes: Yes = False,
    json: options.Json = False,
) -> None:
    """Drop waiting, delayed, paused or parked triggers."""
    call, found = _dry_run(connect.client().discard, ids, filters)
    if found.question and not all_flows:
        choices = ", ".join(f"--flow {name}" for name in found.flows)
        raise ApiError(409, f"{found.question}\nChoose with {choices} or --all-flows.")
    if found.count and not (yes or ids):
        _confirm(f"Discard {_counted(found)}?", found, filters)
    _report("Discarded", _in_batches(call, found, "Discarding"), json)


@commands.command()
@takes_filter
def retry(filters: Filters, ids: Ids = None, yes: Yes = False, json: options.Json = False) -> None:
    """Try triggers now that are held or wait for a retry."""
    client = connect.client()
    if len(ids or ()) == 1 and ids and filters.keys() <= {"flow"}:
        trigger = client.retry(ids[0].strip(), filters.get("flow"))
        how = f"It is being tried again. See how with: tidegate status {trigger.id} --wait 60"
        return show.as_json(trigger) if json else show.say(how)
    call, found = _dry_run(client.retry_many, ids, filters)
    if found.count and not (yes or ids):
        _confirm(f"Retry {_counted(found)}?", found, filters)
    return _report("Retried", _in_batches(call, found, "Retrying"), json)


@commands.command()
@takes_filter
def erase(filters: Filters, ids: Ids = None, yes: Yes = False, json: options.Json = False) -> None:
    """Remove triggers' bodies, labels, output and results for good. Those that wait never run."""
    act = connect.client().erase
    _, found = _dry_run(act, ids, filters)
    if not (found.count or json):
        show.complain("Nothing matches. A label must match exactly, in letter case too.")
    if found.count and not yes:
        question = f"Erase {_counted(found)}, replays and alarms included, for good?"
        _confirm(question, found, filters)
    # Exactly those that were counted, and at once, as each erasure goes through the whole log.
    with progress.shown(f"Erasing {found.count:,} triggers"):
        result = act(ids=[item.id for item in found.items], once=True) if found.count else found
    result.passed_over += found.passed_over if found.count else ()
    _report("Erased", result, json)
    if result.passed_over:
        raise typer.Exit(1)


def _dry_run(act: Call, ids: list[str] | None, filters: Filters) -> tuple[Call, Handled]:
    """Returns the call and what it would affect. It keeps the filter, as triggers may change."""
    call = partial(act, **filters, once=not ids)
    with progress.shown("Counting"):
        return call, call(ids=ids or None, dry_run=True)


def _counted(found: Handled) -> str:
    return f"{found.count} trigger{'s' * (found.count != 1)}"


def _spelled(name: str, value: object) -> str:
    if value is True:
        return name
    return f"{name} {' and '.join(value) if isinstance(value, list) else value}"


def _confirm(question: str, found: Handled, filters: Filters) -> None:
    lines = [question]
    if given := [_spelled(name, value) for name, value in filters.items()]:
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


def _requests(items: list[Affected]) -> Iterator[list[str]]:
    """A parked batch keeps its journal only if one request replays all of it."""
    ids: list[str] = []
    for _, together in groupby(items, lambda item: item.group or item.id):
        ids += (item.id for item in together)
        if len(ids) >= _BATCH_SIZE:
            yield ids
            ids = []
    if ids:
        yield ids


def _in_batches(call: Call, found: Handled, verb: str) -> Handled:
    result = Handled(0, [], found.passed_over)
    # Each batch is for the flows that were shown, or for none if its webhook has none.
    groups = [
        ([item for item in found.items if item.flows], found.flows),
        ([item for item in found.items if not item.flows], []),
    ]
    batches = [(ids, flows) for items, flows in groups for ids in _requests(items)]
    refusal = None
    with progress.shown(f"{verb} {found.count:,} triggers", found.count) as advance:
        for batch, flows in batches:
            try:
                handled = call(ids=batch, flows=flows)
            except ApiError as error:
                if error.status not in (404, 409, 410):
                    raise
                refusal, handled = error, Handled(0, [], [Passed(i, str(error)) for i in batch])
            result.items += handled.items
            result.passed_over += handled.passed_over
            advance(len(batch))
    if refusal and not result.items:
        raise refusal
    result.count = len(result.items)
    return result
