"""Commands that preview and backfill schedules, and show the plan's usage."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import asdict

from tidegate.basics.errors import Fault, Invalid, suggest
from tidegate.project import conversion, project_file
from tidegate.project.definitions import Project
from tidegate.replies import Preview
from tidegate_cli import show
from tidegate_cli.commands import connect, options
from tidegate_cli.commands.runs import IdempotencyKey

commands = typer.Typer()
schedule = typer.Typer(no_args_is_help=True, help="Work with schedules.")
commands.add_typer(schedule, name="schedule")


def _option(help_text: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=help_text, metavar=metavar, show_default=False)


def _split_commas(texts: list[str] | None) -> list[str] | None:
    return [item.strip() for text in texts for item in text.split(",")] if texts else None


@schedule.command()
def preview(
    flow: Annotated[
        str | None, typer.Argument(help="A flow in this folder's project file.")
    ] = None,
    every: Annotated[str | None, _option("An interval, such as 15m.")] = None,
    times: Annotated[str | None, _option("Such as 'monday=9:00,17:00|friday=12:00'.")] = None,
    cron: Annotated[str | None, _option("Five fields; several with ||.")] = None,
    timezone: Annotated[str | None, _option("By default the project's, else UTC.", "ZONE")] = None,
    skip_hours: Annotated[list[str] | None, _option("Such as 0,1,2.")] = None,
    skip_days: Annotated[list[str] | None, _option("Such as saturday,sunday.")] = None,
    next_run: Annotated[str | None, _option("The first run's time.", "TIME")] = None,
    after: Annotated[str | None, _option("By default now.", "TIME")] = None,
    count: Annotated[int, typer.Option(help="How many instants.")] = 5,
    language: Annotated[str, typer.Option(help="en or de.")] = "en",
    json: options.Json = False,
) -> None:
    """Show when a schedule runs next, offline."""
    from tidegate.project.schedules.preview import PreviewRequest, preview

    here = Path.cwd()
    needs_file = flow or (timezone is None and (here / project_file.NAME).exists())
    project = project_file.load(here) if needs_file else Project()
    scheduled = {name: f.schedule for name, f in project.flows.items() if f.schedule}
    if flow and flow not in scheduled:
        raise Invalid([Fault(flow, f"no such flow has a schedule{suggest(flow, scheduled)}")])
    hours = [int(h) if h.isascii() and h.isdigit() else h for h in _split_commas(skip_hours) or ()]
    given = {
        "every": every,
        "times": times,
        "cron": cron,
        "timezone": timezone,
        "skip_hours": hours or None,
        "skip_days": _split_commas(skip_days),
        "next_run": next_run,
        "after": after,
        "count": count,
        "language": language,
    }
    keys = asdict(scheduled[flow]) if flow else {}
    keys |= {name: value for name, value in given.items() if value is not None}
    request = conversion.convert(keys, PreviewRequest)
    result = Preview(*preview(request, project.timezone, datetime.now(UTC)))
    if json:
        return show.as_json(result)
    lines = (f"  {datetime.fromisoformat(instant):%a} {instant}" for instant in result.next)
    show.say("\n".join([result.description, *lines]))
    if flow and keys.get("every") and not keys.get("next_run"):
        show.say("Counted from now. `tidegate flows` shows the applied flow's own next run.")
    return None


@commands.command()
def backfill(
    flow: options.FlowName,
    start: Annotated[str, typer.Option("--from", metavar="TIME", help="The first time, included.")],
    end: Annotated[str, typer.Option("--to", metavar="TIME", help="The last time, included.")],
    idempotency_key: IdempotencyKey = None,
    json: options.Json = False,
) -> None:
    """Run a schedule's past instants in order. The stored last run time stays as it is."""
    result = connect.client().backfill(flow, start, end, idempotency_key=idempotency_key)
    if json:
        return show.as_json(result)
    return show.say(f"Runs queued: {len(result.trigger_ids)}. See them with: tidegate runs {flow}")


@commands.command()
def usage(json: options.Json = False) -> None:
    """Show this month's runs and run time against the plan."""
    used = connect.client().usage()
    if json:
        return show.as_json(used)
    headings = ("MONTH", "PLAN", "RUNS", "OF", "EXCESS", "FLOW+ RUNS", "RUN TIME", "EXCESS TIME")
    row = (
        *(used.month, used.plan or "none", used.runs, used.monthly_runs),
        *(used.excess_runs if used.metered else None, used.plus_runs or None),
        f"{used.runtime_seconds:.1f} s",
        f"{used.excess_runtime_seconds:.1f} s" if used.metered else None,
    )
    return show.table(headings, [row], "")
