"""Commands that replay or discard triggers."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from tidegate.replies import ApiError, Handled, Passed
from tidegate_cli import connect, options, show

commands = typer.Typer()

_AT_ONCE = 500
_REASONS_SHOWN = 10


def _command(verb: str, done: str) -> Callable[..., None]:
    def command(
        ids: Annotated[
            list[str] | None, typer.Argument(help="Triggers' ids; or use a filter.")
        ] = None,
        flow: options.FlowFilter = None,
        webhook: Annotated[str | None, typer.Option(help="Only this webhook's.")] = None,
        status: options.StatusFilter = None,
        since: Annotated[
            str | None, typer.Option(metavar="TIME", help="Received from then.")
        ] = None,
        until: Annotated[
            str | None, typer.Option(metavar="TIME", help="Received before then.")
        ] = None,
        yes: Annotated[
            bool, typer.Option("--yes", "-y", help="Do not ask about the count.")
        ] = False,
        json: options.Json = False,
    ) -> None:
        filters = {"webhook": webhook, "status": status, "since": since, "until": until}
        # Each batch carries the filter: triggers may change while the operator is asked.
        call = partial(getattr(connect.client(), verb), flow=flow, **filters, once=not ids)
        found: Handled = call(ids=ids or None, dry_run=True)
        if found.count and not (ids or yes):
            typer.confirm(f"{verb.capitalize()} {found.count} triggers?", abort=True, err=True)
        result = _in_batches(lambda some: call(ids=some), found, verb)
        if json:
            return show.as_json(result)
        for item in result.items if result.count <= _REASONS_SHOWN else ():
            show.say(" -> ".join([item.id, *item.trigger_ids]))
        for passed in result.passed_over[:_REASONS_SHOWN]:
            show.complain(f"{passed.id}: {passed.reason}")
        return show.say(f"{done}: {result.count}. Passed over: {len(result.passed_over)}.")

    return command


def _in_batches(call: Callable[[list[str]], Any], found: Handled, verb: str) -> Handled:
    from rich.console import Console
    from rich.progress import track

    ids, result = [item.id for item in found.items], Handled(0, [], found.passed_over)
    batches = [ids[start : start + _AT_ONCE] for start in range(0, len(ids), _AT_ONCE)]
    refusal = None
    for batch in track(
        batches, verb, console=Console(stderr=True), disable=not sys.stderr.isatty()
    ):
        try:
            handled = call(batch)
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


commands.command("replay", help="Run finished or parked triggers again, as new triggers.")(
    _command("replay", "Replayed")
)
commands.command("discard", help="Drop waiting, delayed or parked triggers.")(
    _command("discard", "Discarded")
)
